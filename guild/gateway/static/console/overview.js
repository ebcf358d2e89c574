// The overview: the guild's status and its latest traffic.

import { byId, element } from "../dom.js";
import { between, clock, counted, date, due, duration, number } from "./format.js";
import { showGraph } from "./graph.js";
import { letterParts } from "./letter.js";
import { badge, figure, link, list, muted, name, opener, span, table, term, unfinished } from "./parts.js";
import { redraw } from "./steady.js";

const NEWEST_LETTERS = 3;

const nothing = () => span("muted", "–");
/** A figure that leads to the list of what it counts. */
const leading = (count, tone, view, filters) => (count ? link(figure(count, tone), view, filters) : figure(0));

export function showOverview(overview) {
  const { status } = overview;
  const panels = {
    totals: totals(status),
    stuck: stuck(status),
    "newest-dead": newestLetters(overview.dead_letters, status),
    shards: [shards(status)],
    limits: [limits(status)],
    schedules: [schedules(status)],
    workers: [workers(status)],
    agents: agents(status),
    traffic: [traffic(overview.traffic)],
  };
  for (const [id, children] of Object.entries(panels)) redraw(byId(id), ...children);
  for (const id of ["shards", "limits", "schedules"]) byId(id).parentElement.hidden = !status[id].length;
  showGraph(overview);
}

function totals({ workers, agents, waiting, parked, dead_letters }) {
  const sum = (field) => agents.reduce((total, agent) => total + agent[field], 0);
  return Object.entries({
    Workers: span(workers.length ? "" : "bad", String(workers.length)),
    "Handled/s": figure(Math.round(sum("rate") * 10) / 10),
    Backlog: figure(sum("backlog")),
    Retrying: figure(sum("retrying"), "wary"),
    Waiting: leading(waiting, "", "handlers", { state: "waiting" }),
    Parked: leading(parked, "bad", "handlers", { state: "parked" }),
    "Dead letters": leading(dead_letters, "bad", "dead"),
  }).map(([label, value]) => element("div", { className: "card" }, ...term(label, value)));
}

function stuck({ stuck, more_stuck, parked, unread, at }) {
  const remarks = [
    more_stuck && `${number(more_stuck)} more ${parked ? "are parked, " : ""}retry or wait.`,
    unread && `${number(unread)} of them went unread, and may be parked.`,
    parked && "A parked message goes on after a rollback, or once the change is behind ctx.patched().",
  ];
  const items = stuck.map((each) => unfinished(each.kind, each, at));
  return [list(items, "Nothing is stuck."), ...remarks.filter(Boolean).map(muted)];
}

function newestLetters(letters, { dead_letters, at }) {
  const items = letters.slice(0, NEWEST_LETTERS).map((letter) => letterParts(letter, at));
  const all = dead_letters > items.length && link(`All ${counted(dead_letters, "dead letter")}`, "dead");
  return [list(items, "There are no dead letters."), all];
}

function shards({ shards, at }) {
  const rows = shards.map((each) => {
    if (!each.reachable) return [span("bad", `${each.number} (away)`), nothing(), nothing(), nothing(), nothing()];
    const bytes = each.outboxes.reduce((total, outbox) => total + outbox.bytes, 0);
    const oldest = Math.min(...each.outboxes.map((outbox) => Date.parse(outbox.oldest_at)));
    const age = bytes ? duration(Date.parse(at) - oldest) : nothing();
    return [String(each.number), figure(each.workers), figure(each.backlog), figure(bytes), age];
  });
  return table(["Shard", "Workers", "Backlog", "Outbox bytes", "Oldest"], rows, "");
}

function limits({ limits }) {
  const rows = limits.map((each) => [
    name(each.name),
    number(each.running) + (each.concurrency ? ` of ${number(each.concurrency)}` : ""),
    each.rate ? `${number(each.used)} of ${each.rate}` : nothing(),
    figure(each.waiting, "wary"),
  ]);
  return table(["Limit", "Running", "Rate", "Waiting"], rows, "");
}

function schedules({ schedules, at }) {
  const rows = schedules.map(({ agent, method, every, crons, next_at, unhandled }) => {
    const times = crons.map((cron) => cron.replace(/^(\S+) (.*)/, "$2 ($1)"));
    if (every) times.unshift(`every ${duration(every * 1000)}`);
    const next = next_at ? element("time", { title: date(next_at) }, due(next_at, at)) : "once a worker starts";
    return [name(`${agent}.${method}`), times.join(", "), span("", next, unhandled ? ", if its last has ended" : "")];
  });
  return table(["Schedule", "When", "Next tick"], rows, "");
}

function workers({ workers }) {
  const rows = workers.map((each) => [
    element("div", { title: `Hosts ${each.agents.join(", ")}` }, name(each.id), muted(`${each.host}, pid ${each.pid}`)),
    String(each.revision),
    figure(each.agents.length),
    figure(each.partitions),
  ]);
  return table(["Worker", "Revision", "Agents", "Partitions"], rows, "No worker is live.");
}

function agents({ agents, at, sampled }) {
  const columns = ["Agent", "Workers", "Backlog", "Waiting", "Oldest", "Rate/s", "Handled", "Failures", "Dead"];
  const rows = agents.map((agent) => [
    link(name(agent.id), "instances", { agent: agent.id }),
    span(agent.workers ? "" : "bad", String(agent.workers)),
    figure(agent.backlog),
    leading(agent.waiting, "", "handlers", { agent: agent.id }),
    agent.oldest_at ? between(agent.oldest_at, at) : nothing(),
    figure(agent.rate),
    figure(agent.handled),
    figure(agent.failures, "wary"),
    leading(agent.dead_letters, "bad", "dead", { agent: agent.id }),
  ]);
  const caveat = sampled && muted("There are too many to count by agent, so Waiting and Dead may be too low.");
  return [table(columns, rows, "The guild has no agents."), caveat];
}

function traffic(handled) {
  const rows = handled.map((each) => [
    name(each.agent),
    each.type,
    Object.assign(badge(each.outcome), { title: each.error }),
    span("muted", clock(each.at)),
    duration(each.ms),
    opener("Trace", "trace", { conversation: each.conversation_id }),
  ]);
  return table(["Instance", "Message", "Outcome", "Time", "Took", "Conversation"], rows, "Nothing has been handled.");
}
