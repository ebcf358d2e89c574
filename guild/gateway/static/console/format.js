// Numbers and times as text.

const UNITS = [
  ["d", "h", 36e5, 24],
  ["h", "m", 6e4, 60],
  ["m", "s", 1e3, 60],
];

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clock = (at) => new Date(at).toLocaleTimeString("en-GB");
export const date = (at) => new Date(at).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });
export const between = (start, end) => duration(new Date(end) - new Date(start));
export const age = (ms) => (ms < 9500 ? `${Math.round(ms / 1000)}s` : duration(Math.max(ms, 10_000)));
export const due = (at, now) =>
  new Date(at) > new Date(now) ? `in ${between(now, at)}` : `due ${between(at, now)} ago`;

/** In its two largest units, as in `2h 5m`. */
export function duration(ms) {
  if (ms < 1000) return `${Math.max(ms, 0)}ms`;
  if (ms < 9950) return `${(ms / 1000).toFixed(1)}s`;
  for (const [large, small, size, perLarge] of UNITS) {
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
  if (until) parts.push(`${state === "retrying" ? "next attempt" : "deadline"} ${due(until, now)}`);
  return parts.join(", ");
}
