import { type Duration, milliseconds } from "../duration.js";
import { type Schema, type Unchecked, validate } from "../schema.js";
import { type EventOptions, follow } from "./events.js";
import { type CallOptions, type ClientOptions, Http } from "./http.js";
import { MainThread, Thread } from "./thread.js";
import type { AgentCard, Question, Receipt, ThreadInfo, UserEvent } from "./types.js";

export interface ServiceOptions extends CallOptions {
  /** A repeat under the same key has no effect, and gets the first one's result. */
  idempotencyKey?: string;
}

/**
 * A client of a guild's gateway, for Node and for browsers.
 *
 * `send`, `ask` and `publish` need a service's token. The rest act for the user whose token it has.
 */
export class GuildClient {
  readonly #http: Http;

  constructor(options: ClientOptions) {
    this.#http = new Http(options);
  }

  /** Send a message to `agent` or `agent/key`. It resolves once Redis has the message. */
  send(to: string, type: string, payload: unknown = {}, options?: ServiceOptions): Promise<Receipt> {
    const [agent, key] = split(to);
    const path = `agents/${agent}/send/${encodeURIComponent(type)}`;
    return this.#http.call("POST", path, { ...options, query: { key }, body: payload });
  }

  /** Wait for an agent's answer, or `Refused`, `RemoteError`, `AskTimeout` or `Cancelled`. */
  async ask<T = Unchecked>(
    to: string,
    type: string,
    payload: unknown = {},
    {
      expect,
      timeout,
      ...options
    }: ServiceOptions & { expect?: Schema<unknown, T>; timeout?: Duration } = {},
  ): Promise<T> {
    const [agent, key] = split(to);
    const path = `agents/${agent}/ask/${encodeURIComponent(type)}`;
    const query = { key, timeout: timeout && milliseconds(timeout) / 1000 };
    const answer = await this.#http.data("POST", path, { ...options, query, body: payload });
    return validate(expect, answer, `the answer to ${type}`);
  }

  /** Publish an event to `topic` or `topic/source`. */
  publish(topic: string, type: string, payload: unknown = {}, options?: ServiceOptions): Promise<Receipt> {
    const [name, source] = split(topic);
    const path = `topics/${name}/${encodeURIComponent(type)}`;
    return this.#http.call("POST", path, { ...options, query: { source }, body: payload });
  }

  /** The user's main thread, or the one with this id. */
  thread(): MainThread;
  thread(id: string): Thread;
  thread(id?: string | null): MainThread;
  thread(id?: string | null): MainThread {
    return typeof id === "string" ? new Thread(this.#http, id) : new MainThread(this.#http);
  }

  /** All but the main one, with the one that was last used first. */
  threads(options?: CallOptions): Promise<ThreadInfo[]> {
    return this.#http.call("GET", "threads", options);
  }

  /** The agents that this user may name as a target. */
  agents(options?: CallOptions): Promise<AgentCard[]> {
    return this.#http.call("GET", "agents", options);
  }

  /** The open questions of all threads, oldest first. */
  questions(options?: CallOptions): Promise<Question[]> {
    return this.#http.call("GET", "questions", options);
  }

  /** Only the first answer that fits counts. A later one gets `QuestionClosed`. */
  answer(questionId: string, value: unknown, options?: CallOptions): Promise<void> {
    return this.#http.call("POST", `questions/${encodeURIComponent(questionId)}`, {
      ...options,
      body: { value },
    });
  }

  /**
   * The events of all the user's threads, without end. After a lost connection it goes on from its cursor.
   *
   * It throws `CursorExpired` if events were missed that are no longer kept, and `Unauthorized` if the token is
   * refused.
   */
  events(options: EventOptions = {}): AsyncGenerator<UserEvent, void> {
    return follow(this.#http, undefined, options);
  }
}

/** The first part as it stands in a path, and the rest, which may have slashes of its own. */
function split(address: string): [string, string | undefined] {
  const [name = "", ...rest] = address.split("/");
  return [encodeURIComponent(name), rest.length ? rest.join("/") : undefined];
}
