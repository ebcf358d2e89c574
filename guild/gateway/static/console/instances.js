// The lists of instances and of their waiting handlers, and the details of each.

import { element } from "../dom.js";
import { clock, counted, due } from "./format.js";
import { Listing } from "./listing.js";
import { read } from "./operator.js";
import { badge, facts, list, muted, name, offer, opener, paragraph, span, terms, unfinished } from "./parts.js";

const choices = (agents) => agents.map((agent) => [agent, agent]);

export const handlers = new Listing("handlers", {
  prepare({ agent = "", state = "" }, agents) {
    offer(handlers.form.elements.agent, new Map([["", "All"], ...choices(agents)]), agent);
    handlers.form.elements.state.value = state;
  },
  draw: ({ items, at }) => (items.length ? list(items.map((each) => unfinished(each.state, each, at))) : null),
});

export const instances = new Listing("instances", {
  prepare(filters, agents) {
    filters.agent ??= agents[0] ?? "";
    offer(instances.form.elements.agent, new Map(choices(agents)), filters.agent);
    instances.form.elements.prefix.value = filters.prefix ?? "";
  },
  draw({ items }) {
    const rows = items.map((id) => [opener(name(id), "instance", { id })]);
    return rows.length ? list(rows, "", "compact") : null;
  },
});

export const instanceDetails = {
  title: ({ id }) => `Instance ${id}`,
  read: (about) => read("instance", about),
  draw: ({ state, maps, waiting, at }) => [
    waiting && list([unfinished(waiting.state, waiting, at)]),
    terms(Object.fromEntries(Object.entries(maps).map(([map, count]) => [map, counted(count, "item")]))),
    state === null ? muted("It has no state.") : element("pre", {}, state),
  ],
};

export const journalDetails = {
  title: ({ agent }) => `Journal of ${agent}`,
  read: ({ id, cursor }) => read("journal", { id, cursor }),
  draw: ({ items, next, at }, about) => [
    list(
      items.map((call) => callParts(call, at)),
      "This part of it records no call.",
      "tree",
    ),
    next && opener("Later calls", "journal", { ...about, cursor: next }),
  ],
};

function callParts({ kind, target, state, until, ended_at, result }, now) {
  // A compensation is only kept, and is sent if the handler ends without success.
  const shown = badge(kind === "compensate" ? "pending" : state);
  const heading = facts(name(kind), target, shown, until && span("muted", `deadline ${due(until, now)}`));
  const outcome = result && result !== "null" ? paragraph(state === "failed" ? "bad" : "muted code", result) : "";
  return [span("muted", ended_at ? clock(ended_at) : ""), element("div", {}, heading, outcome)];
}
