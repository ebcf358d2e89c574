// Draws a thread. The only markup that it takes is the gateway's own rendering of Markdown.

import { element, showOnly } from "../dom.js";
import { attachment } from "./files.js";
import { textOf } from "./outbox.js";
import { closedQuestion, retryOf } from "./questions.js";

export class Transcript {
  #log;
  #questions;
  #outbox;
  #takeBack;
  /** The nodes of the last drawing, by key. What stays the same is not built, or read aloud, again. */
  #nodes = new Map();
  // A screen reader gets the finished answer, not each piece of it.
  #draft = element("div", { className: "said assistant draft", dir: "auto", ariaHidden: "true" });

  /** `takeBack(item)` is called for a message of the outbox that the user no longer wants sent. */
  constructor(log, questions, outbox, takeBack) {
    this.#log = log;
    this.#questions = questions;
    this.#outbox = outbox;
    this.#takeBack = takeBack;
  }

  draw(thread) {
    const nodes = new Map();
    const keep = (key, make) => nodes.has(key) || nodes.set(key, this.#nodes.get(key) ?? make());
    const open = new Map(this.#questions.of(thread.id).map((question) => [question.id, question]));
    const endings = thread.entries.filter(({ kind }) => kind === "answer" || kind === "question_closed");
    const closed = new Map(endings.map(({ message }) => [message.id, message]));
    const answered = [...closed.values()].filter((question) => question.answered);
    const asking = [...open.values()].some((question) => question.conversation_id === thread.openTurn);
    const queued = asking ? "Queued until you have answered the question." : "Queued behind your earlier message.";

    // A question stays where it was asked, and its answer is shown there too.
    const place = (asked) => {
      const question = open.get(asked.id) ?? closed.get(asked.id) ?? asked;
      if (!open.has(asked.id)) keep(`${asked.id} ${question.answered}`, () => closedQuestion(question));
      else if (!nodes.has(asked.id)) nodes.set(asked.id, this.#questions.card(question, retryOf(question, answered)));
    };
    for (const entry of thread.entries) {
      const { kind, key, conversation_id: turn } = entry;
      if (!(kind in DRAWERS)) place(entry.message);
      else if (entry.text || partsOf(entry.message).length || kind === "alert") keep(key, () => DRAWERS[kind](entry));
      if (kind === "message" && thread.turns.has(turn) && turn !== thread.openTurn)
        keep(queued + key, () => note(queued));
    }
    for (const question of open.values()) place(question);
    if (thread.openTurn && (thread.draft || !asking)) nodes.set("draft", this.#draft);
    for (const item of this.#outbox.of(thread.id)) {
      const state = item.conversation ? "sent" : this.#outbox.delayed ? "delayed" : "sending";
      keep(item.key, () => bubble("user unsent", { text: textOf(item.body), message: item.body }, "You"));
      keep(state + item.key, () => this.#progress(item, state));
    }
    this.#draft.textContent = thread.draft;
    showOnly(this.#log, [...nodes.values()]);
    this.#nodes = nodes;
  }

  drawDraft(thread) {
    if (this.#draft.isConnected) this.#draft.textContent = thread.draft;
    else this.draw(thread);
  }

  #progress(item, state) {
    if (state !== "delayed") return note(state === "sent" ? "Sent. Waiting to be taken up." : "Sending…");
    const edit = element("button", { className: "link", onclick: () => this.#takeBack(item) }, "Take back");
    return note("Not sent yet. It goes out as soon as it can. ", edit);
  }
}

const DRAWERS = {
  message: (entry) => bubble("user", entry),
  response: (entry) => bubble("assistant", entry),
  stopped: (entry) => bubble("assistant stopped", entry, "Unfinished answer"),
  alert: ({ message: { title, content, level } }) =>
    element(
      "div",
      { className: `alert ${level}` },
      element("strong", {}, title),
      element("p", { className: "plain" }, content),
    ),
};

const partsOf = (message) =>
  Array.isArray(message?.content) ? message.content.filter(({ type }) => type !== "text") : [];
const note = (...children) => element("p", { className: "note" }, ...children);

function bubble(role, { text, html, message }, ariaLabel = role === "user" ? "You" : "Answer") {
  const said = element("article", { className: `said ${role}`, ariaLabel });
  if (html) said.append(element("div", { className: "markdown", dir: "auto", innerHTML: html }));
  else if (text) said.append(element("p", { className: "plain", dir: "auto" }, text));
  said.append(...partsOf(message).map(attachment));
  return said;
}
