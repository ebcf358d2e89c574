// Turns the results of the admin queries into elements.

import {
  badge, between, clock, duration, facts, figure, list, muted, opener, span, strong, table, timing,
} from "./console-parts.js";
import { element } from "./dom.js";

const DEEPEST = 12;

const brief = (text) => element("p", { className: "brief" }, text);
const term = (name, value) => [element("dt", {}, name), element("dd", {}, value)];

export function totals({ workers, agents, waiting, parked, dead_letters }) {
  const sum = (name) => agents.reduce((total, agent) => total + agent[name], 0);
  return Object.entries({
    Workers: span(workers.length ? "" : "bad", String(workers.length)),
    "Handled per second": figure(Math.round(sum("rate") * 10) / 10),
    Backlog: figure(sum("backlog")),
    Waiting: figure(waiting),
    ...(parked ? { Parked: figure(parked, "bad") } : {}),
    Retrying: figure(sum("retrying"), "wary"),
    "Dead letters": figure(dead_letters, "bad"),
  }).map(([name, value]) => element("div", { className: "card" }, ...term(name, value)));
}

export function agents({ agents, at, sampled }) {
  const columns = ["Agent", "Workers", "Backlog", "Waiting", "Oldest", "Rate/s", "Handled", "Failures", "Dead"];
  const rows = agents.map((agent) => [
    strong(agent.id),
    span(agent.workers ? "" : "bad", String(agent.workers)),
    figure(agent.backlog),
    figure(agent.waiting),
    agent.oldest_at ? between(agent.oldest_at, at) : span("muted", "–"),
    figure(agent.rate),
    figure(agent.handled),
    figure(agent.failures, "wary"),
    figure(agent.dead_letters, "bad"),
  ]);
  const caveat = sampled ? [muted("There are too many to count by agent, so Waiting and Dead may be too low.")] : [];
  return [table(columns, rows, "The guild has no agents."), ...caveat];
}

export function workers({ workers }) {
  const rows = workers.map((each) => [
    element("span", { title: `Hosts ${each.agents.join(", ")}` }, each.id),
    `${each.host}, pid ${each.pid}`,
    String(each.revision),
    figure(each.agents.length),
    figure(each.partitions),
  ]);
  return [table(["Worker", "Process", "Revision", "Agents", "Partitions"], rows, "No worker is live.")];
}

export function stuck({ stuck, more_stuck, parked, unread, at }) {
  const items = stuck.map((each) => [
    facts(
      badge(each.kind),
      strong(each.agent),
      each.type,
      each.conversation_id && opener("Trace", "trace", each.conversation_id),
    ),
    brief(each.why),
    muted(timing(each.kind, each, at)),
  ]);
  const remarks = [
    more_stuck && `${more_stuck.toLocaleString("en")} more ${parked ? "are parked, " : ""}retry or wait.`,
    unread && `${unread.toLocaleString("en")} of them went unread, and may be parked.`,
    parked && "A parked message goes on after a rollback, or once the change is behind ctx.patched().",
  ];
  return [list(items, "Nothing is stuck."), ...remarks.filter(Boolean).map(muted)];
}

export function deadLetters(letters, { dead_letters, at }) {
  const items = letters.map((each) => [
    facts(badge(each.reason, "bad"), strong(each.agent), each.type, opener("Open", "letter", each.id)),
    brief(each.error),
    muted(`${between(each.at, at)} ago`),
  ]);
  const older = dead_letters - letters.length;
  const more = older > 0 ? [muted(`${older.toLocaleString("en")} more. The command guild dead lists them all.`)] : [];
  return [list(items, "There are no dead letters."), ...more];
}

export function traffic(handled) {
  const rows = handled.map((each) => [
    span("muted", clock(each.at)),
    each.agent,
    each.type,
    Object.assign(badge(each.outcome), { title: each.error }),
    duration(each.ms),
    opener("Trace", "trace", each.conversation_id),
  ]);
  return [table(["Time", "Instance", "Message", "Outcome", "Took", "Conversation"], rows, "Nothing has been handled.")];
}

export function letter(found) {
  const terms = Object.entries({
    At: new Date(found.at).toLocaleString("en-GB"),
    Instance: found.agent,
    Conversation: found.conversation_id && opener(found.conversation_id, "trace", found.conversation_id),
    User: found.user_id,
    Reason: found.reason,
    Attempts: String(found.attempts),
    Error: found.error,
    Message: found.type,
  }).flatMap(([name, value]) => (value ? term(name, value) : []));
  return [element("dl", {}, ...terms), element("pre", {}, found.payload)];
}

export function trace({ spans, at, cancelled, truncated }) {
  const start = Math.min(...spans.map((each) => new Date(each.at)));
  const items = spans.map((each) => {
    const { attempts, unfinished, state } = each;
    const took = unfinished ? timing(state, unfinished, at) : duration(attempts.at(-1).ms);
    const notes = attempts.filter(({ error }) => error).map(({ attempt, error }) => `Attempt ${attempt} failed: ${error}`);
    if (unfinished?.why && !(state === "retrying" && notes.length)) notes.push(unfinished.why);
    const dead = each.dead_letter_id && opener("Dead letter", "letter", each.dead_letter_id);
    const heading = facts(strong(each.agent), each.type, badge(state), span("muted", took), dead);
    const body = element("div", {}, heading, ...notes.map(muted));
    body.style.marginLeft = `${Math.min(each.depth, DEEPEST) * 1.4}rem`;
    return [span("muted", `+${between(start, each.at)}`), body];
  });
  const remarks = [cancelled && "It was cancelled.", truncated && "It is too long to show whole, so its start is left out."];
  const tree = list(items, "The log holds none of its messages.");
  tree.classList.add("tree");
  return [...remarks.filter(Boolean).map(muted), tree];
}
