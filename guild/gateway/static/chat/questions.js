// The user's open questions, in all threads, and how a question looks while it is open and afterwards.

import { element } from "../dom.js";
import { field } from "./fields.js";
import { choicesOf, labelFor, simplify, wordsFor } from "./schema.js";

/** When questions come or go, another's button may land under the pointer. Clicks count again after this long. */
const SETTLING_MS = 700;

export class Questions {
  #open = new Map();
  /** A card lives as long as its question, so it keeps what was typed into it. */
  #cards = new Map();
  #answer;
  #settling = null;

  /** `answer(id, value)` rejects with the reason. */
  constructor(answer) {
    this.#answer = answer;
  }

  get all() {
    return [...this.#open.values()];
  }

  of(threadId) {
    return this.all.filter((question) => question.thread_id === threadId);
  }

  set(questions) {
    const before = [...this.#open.keys()].join();
    this.#open = new Map(questions.map((question) => [question.id, question]));
    for (const id of this.#cards.keys()) if (!this.#open.has(id)) this.#cards.delete(id);
    if (before !== [...this.#open.keys()].join()) this.#settle();
  }

  apply({ kind, message }) {
    if (kind === "question") this.set([...this.all, message]);
    if (kind === "question_closed") this.set(this.all.filter(({ id }) => id !== message.id));
  }

  /** `earlier` is what `retryOf` gives. */
  card(question, earlier) {
    if (!this.#cards.has(question.id)) this.#cards.set(question.id, this.#build(question, earlier));
    return this.#cards.get(question.id);
  }

  #settle() {
    clearTimeout(this.#settling);
    this.#settling = setTimeout(() => {
      this.#settling = null;
      this.#cards.forEach(this.#mark);
    }, SETTLING_MS);
    this.#cards.forEach(this.#mark);
  }

  #mark = (card) => {
    const held = Boolean(this.#settling || card.ariaBusy);
    for (const button of card.querySelectorAll(".choices button")) button.ariaDisabled = held || null;
  };

  #build({ id, text, schema }, earlier) {
    const { fields, buttons, read } = controlsFor(schema, earlier?.answer);
    const problem = element("p", { className: "problem", role: "alert" }, earlier?.problem ?? "");
    const choices = element("div", { className: "choices" }, ...buttons);
    const card = element(
      "form",
      { className: "card question", ariaLabel: "Question", tabIndex: -1 },
      element("h3", {}, "Your answer is needed"),
      element("p", { className: "plain", dir: "auto" }, earlier?.text ?? text),
      ...fields,
      problem,
      choices,
    );
    // `detail` counts the clicks of one gesture, and is 0 for a key, which acts on the focus and cannot go astray.
    choices.onclick = (event) => {
      if (event.detail > 1 || (event.detail && this.#settling)) event.preventDefault();
    };
    card.onsubmit = async (event) => {
      event.preventDefault();
      if (card.ariaBusy) return;
      card.ariaBusy = "true";
      this.#mark(card);
      problem.textContent = "";
      // After an answer, the card stays busy until the event that closes the question replaces it.
      await this.#answer(id, read(event.submitter) ?? null).catch((error) => {
        problem.textContent = error.message;
        card.ariaBusy = null;
        this.#mark(card);
      });
    };
    this.#mark(card);
    return card;
  }
}

function controlsFor(root, value) {
  const schema = simplify(root, root);
  const choices = choicesOf(schema)?.concat(schema.nullable ? [null] : []);
  if (choices) {
    const buttons = choices.map((each) =>
      element("button", { className: each === true ? "primary" : "" }, wordsFor(each)),
    );
    return { fields: [], buttons, read: (pressed) => choices[buttons.indexOf(pressed)] };
  }
  const { node, read } = field("", root, { root, value });
  return { fields: [node], buttons: [element("button", { className: "primary" }, "Answer")], read };
}

/**
 * An agent whose validator refuses an answer asks again, with the reason after a blank line. For such a question,
 * this gives the first `text`, the `problem` and the refused `answer`. `answered` has the thread's answered
 * questions, oldest first.
 */
export function retryOf({ text, schema, conversation_id }, answered) {
  const same = answered.filter(
    (each) => each.conversation_id === conversation_id && JSON.stringify(each.schema) === JSON.stringify(schema),
  );
  const first = same.find((each) => text.startsWith(`${each.text}\n\n`));
  if (!first) return null;
  const { answer } = same.findLast((each) => each.text.startsWith(first.text));
  return { text: first.text, problem: text.slice(first.text.length).trim(), answer };
}

export function closedQuestion({ text, answered, answer }) {
  const outcome = answered
    ? [element("span", { className: "muted" }, "You answered: "), shown(answer)]
    : [element("span", { className: "muted" }, "Closed without your answer.")];
  return element(
    "section",
    { className: "card closed", ariaLabel: answered ? "Answered" : "Unanswered" },
    element("p", { className: "plain", dir: "auto" }, text),
    element("div", { className: "outcome" }, ...outcome),
  );
}

function shown(value) {
  if (value === null || typeof value !== "object") return element("strong", { dir: "auto" }, wordsFor(value));
  if (Array.isArray(value)) return element("ul", {}, ...value.map((each) => element("li", {}, shown(each))));
  const rows = Object.entries(value).map(([name, each]) => [
    element("dt", {}, labelFor(name)),
    element("dd", {}, shown(each)),
  ]);
  return element("dl", {}, ...rows.flat());
}
