// The pieces that the console's views are made of. Whatever comes from Redis becomes text.

import { element } from "../dom.js";
import { number, timing } from "./format.js";
import { query } from "./operator.js";

const TONES = {
  good: ["ok", "healthy"],
  wary: ["retried", "retrying", "slow", "refused", "busy", "expired", "unknown"],
  bad: ["failed", "dead", "shard", "shard", "unhosted", "outdated", "parked", "needs attention"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "calm";
export const span = (className, ...children) => element("span", { className }, ...children);
export const paragraph = (className, text) => element("p", { className }, text);
export const muted = (text) => paragraph("muted", text);
export const badge = (state, tone = toneOf(state)) => span(`badge ${tone}`, state);
export const facts = (...parts) => element("div", { className: "facts" }, ...parts.filter(Boolean));
export const figure = (value, tone = "") => span(value ? tone : "muted", number(value));
export const term = (label, value) => [element("dt", {}, label), element("dd", {}, value)];
export const button = (label, onclick, className = "") =>
  element("button", { type: "button", className, onclick }, label);

/** A name is never cut, since long ones often differ only at the end. It breaks after a separator if it can. */
export const name = (text) =>
  element("strong", {}, ...text.split(/(?<=[_/.])/).flatMap((part) => [part, element("wbr")]));

/** A link to one of the page's views, with filters. */
export const link = (label, view, filters = {}) => element("a", { href: `#${view}?${query(filters)}` }, label);

/** A button that opens a kind of details. It holds no handler: details.js listens for them all. */
export const opener = (label, kind, about) =>
  element("button", { className: "link", type: "button", name: kind, value: query(about) }, label);

export function terms(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return element("dl", {}, ...given.flatMap(([label, value]) => term(label, value)));
}

/** Each cell knows its column's name, which a narrow screen shows in place of the table's head. */
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return muted(whenEmpty);
  const cell = (content, index) => {
    const made = element("td", {}, content);
    made.dataset.label = columns[index];
    return made;
  };
  const head = element("tr", {}, ...columns.map((column) => element("th", { scope: "col" }, column)));
  const body = element("tbody", {}, ...rows.map((cells) => element("tr", {}, ...cells.map(cell))));
  return element("table", {}, element("thead", {}, head), body);
}

export function list(items, whenEmpty, className = "") {
  if (!items.length) return muted(whenEmpty);
  return element("ul", { className }, ...items.map((parts) => element("li", {}, ...parts.filter(Boolean))));
}

export const compensating = (compensations) =>
  compensations.length > 0 && muted(`If it fails or is cancelled, it sends ${compensations.join(", then ")}.`);

export const journalOpener = ({ journal_id, agent }) =>
  journal_id && opener("Journal", "journal", { id: journal_id, agent });

/** The parts of a list item for an unfinished message, or for whatever else is stuck. */
export function unfinished(state, message, now) {
  const { agent, type, why, conversation_id, compensations } = message;
  const trace = conversation_id && opener("Trace", "trace", { conversation: conversation_id });
  return [
    facts(badge(state), name(agent), type, span("openers", ...[journalOpener(message), trace].filter(Boolean))),
    paragraph("why", why),
    compensating(compensations),
    muted(timing(state, message, now)),
  ];
}

/** `choices` maps each value to its label. What is chosen stays a choice, even if it is not among them. */
export function offer(select, choices, chosen) {
  const all = choices.has(chosen) ? choices : new Map([...choices, [chosen, chosen]]);
  update(select, ...[...all].map(([value, label]) => new Option(label, value)));
  if (select.value !== chosen) select.value = chosen;
}

/** Gives `parent` these children by changing only what differs, so that focus and selected text survive. */
export function update(parent, ...given) {
  const children = given.filter(Boolean).map((child) => (child instanceof Node ? child : new Text(child)));
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
  children.forEach((wanted, index) => {
    const shown = parent.childNodes[index];
    if (!shown) parent.append(wanted);
    else if (!shown.cloneNode().isEqualNode(wanted.cloneNode())) shown.replaceWith(wanted);
    else update(shown, ...wanted.childNodes);
  });
}
