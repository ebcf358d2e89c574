// The pieces that the console's views are made of. Whatever comes from Redis becomes text.

import { element } from "./dom.js";

const TONES = {
  good: ["ok", "healthy"],
  wary: ["retried", "retrying", "slow", "refused", "busy", "expired"],
  bad: ["failed", "dead", "unhosted", "outdated", "parked", "needs attention"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "calm";
export const span = (className, ...children) => element("span", { className }, ...children);
export const badge = (state, tone = toneOf(state)) => span(`badge ${tone}`, state);
export const muted = (text) => element("p", { className: "muted" }, text);
export const strong = (text) => element("strong", {}, text);
export const facts = (...parts) => element("div", { className: "facts" }, ...parts.filter(Boolean));
export const figure = (number, tone = "") => span(number ? tone : "muted", number.toLocaleString("en"));
export const clock = (at) => new Date(at).toLocaleTimeString("en-GB");
export const between = (start, end) => duration(new Date(end) - new Date(start));

/** A button that opens a view. It holds no handler: console.js listens for them all. */
export const opener = (label, name, value) =>
  element("button", { className: "link", type: "button", name, value }, label);

export function duration(ms) {
  if (ms < 1000) return `${Math.max(ms, 0)}ms`;
  if (ms < 9950) return `${(ms / 1000).toFixed(1)}s`;
  for (const [large, small, size, perLarge] of [["d", "h", 36e5, 24], ["h", "m", 6e4, 60], ["m", "s", 1e3, 60]]) {
    const count = Math.round(ms / size);
    const [whole, rest] = [Math.floor(count / perLarge), count % perLarge];
    if (whole) return rest ? `${whole}${large} ${rest}${small}` : `${whole}${large}`;
  }
  return `${Math.round(ms / 1000)}s`;
}

/** Since when and until when, for a message that is not finished. */
export function timing(state, { since, until }, now) {
  const parts = [];
  if (since) parts.push(state === "delayed" ? `due in ${between(now, since)}` : `for ${between(since, now)}`);
  if (until) {
    const when = new Date(until) > new Date(now) ? `in ${between(now, until)}` : `due ${between(until, now)} ago`;
    parts.push(`${state === "retrying" ? "next attempt" : "deadline"} ${when}`);
  }
  return parts.join(", ");
}

export function table(columns, rows, whenEmpty) {
  if (!rows.length) return muted(whenEmpty);
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("table", {}, element("thead", {}, row("th", columns)), body);
}

export function list(items, whenEmpty) {
  if (!items.length) return muted(whenEmpty);
  return element("ul", {}, ...items.map((parts) => element("li", {}, ...parts)));
}

/** Gives `parent` these children by changing only what differs, so that focus and selected text survive. */
export function update(parent, ...children) {
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
  children.forEach((wanted, index) => {
    const shown = parent.childNodes[index];
    if (!shown) parent.append(wanted);
    else if (!shown.cloneNode().isEqualNode(wanted.cloneNode())) shown.replaceWith(wanted);
    else update(shown, ...wanted.childNodes);
  });
}
