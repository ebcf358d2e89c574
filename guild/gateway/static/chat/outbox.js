// The messages that are written and not yet in a transcript. They are sent in order, and outlive a reload.

import { backOff } from "../session.js";

const STORED = `guild-outbox:${new URL(".", location.href).pathname}`;
/** A message that was accepted so long ago, and is not in its transcript, has most likely been cleared from it. */
const ACCEPTED_MS = 10 * 60_000;

export class Outbox {
  /** Each has the `body` to post, an idempotency `key`, and once it is accepted a `conversation`. */
  #items = [];
  #arrived = new Set();
  #session;
  #listener;
  #sending = false;
  #wake = () => {};
  /** Whether the last try has failed. */
  delayed = false;

  /** `listener` has `changed()` and `refused(body, problem)`. */
  constructor(session, listener) {
    this.#session = session;
    this.#listener = listener;
  }

  of(threadId) {
    return this.#items.filter((item) => item.body.thread === threadId && (item.conversation || !item.echoed));
  }

  /** Takes up what this tab had left unsent, if the same user wrote it. */
  restore() {
    const { user, items } = JSON.parse(sessionStorage.getItem(STORED)) ?? {};
    this.#set(user === this.#session.user ? items : []);
  }

  add(body) {
    this.#set([...this.#items, { body, key: randomId() }]);
  }

  remove(unwanted) {
    this.#set(this.#items.filter((item) => !unwanted(item)));
  }

  /** Drops the messages whose conversations are among these entries of a transcript. */
  settle(entries) {
    for (const entry of entries) this.#arrived.add(entry.conversation_id);
    this.remove((item) => this.#arrived.has(item.conversation) || Date.now() - item.acceptedAt > ACCEPTED_MS);
  }

  /** A message's event can overtake the answer to its post, and until then is known only by its words. */
  notice(event) {
    const item = this.#next();
    if (item?.body.thread === event.thread && textOf(item.body) === event.text) item.echoed = true;
    this.settle([event]);
  }

  retryNow() {
    this.#wake();
  }

  #set(items) {
    this.#items = items;
    sessionStorage.removeItem(STORED);
    window.onbeforeunload = null;
    try {
      if (items.length) sessionStorage.setItem(STORED, JSON.stringify({ user: this.#session.user, items }));
    } catch {
      // The storage is full, so a reload would lose them.
      window.onbeforeunload = (event) => event.preventDefault();
    }
    this.#listener.changed();
    if (!this.#sending) this.#sendAll();
  }

  #next() {
    return this.#items.find((item) => !item.conversation);
  }

  async #sendAll() {
    this.#sending = true;
    for (let failures = 0; this.#next(); ) {
      this.delayed = !(await this.#send(this.#next()));
      this.settle([]);
      failures = this.delayed ? failures + 1 : 0;
      if (failures) await Promise.race([backOff(failures), new Promise((wake) => (this.#wake = wake))]);
    }
    this.#sending = this.delayed = false;
  }

  /** Returns false if the message is to be tried again. Under its key it starts one turn at most. */
  async #send(item) {
    try {
      const receipt = await this.#session.call("POST", "v1/chat", item.body, { "Idempotency-Key": item.key });
      Object.assign(item, { conversation: receipt.conversation_id, acceptedAt: Date.now() });
    } catch (problem) {
      if (problem.passing || problem.status === 401) return false;
      this.remove((each) => each === item);
      this.#listener.refused(item.body, problem);
    }
    return true;
  }
}

/** The text of a message from the composer, which puts it before the files. */
export const textOf = ({ content }) => (typeof content === "string" ? content : (content[0].text ?? ""));

/** `crypto.randomUUID` is missing from a page that is served without TLS. */
export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(10)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
