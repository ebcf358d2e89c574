// The tree of what caused what in a conversation.

import { element } from "../dom.js";
import { announce } from "./actions.js";
import { between, duration, timing } from "./format.js";
import { post, query, read } from "./operator.js";
import {
  badge,
  button,
  compensating,
  facts,
  journalOpener,
  list,
  muted,
  name,
  opener,
  paragraph,
  span,
} from "./parts.js";

const DEEPEST = 12;

export const traceDetails = {
  title: ({ conversation }) => `Conversation ${conversation}`,
  read: (about) => read("trace", about),
  actions: ({ conversation_id, finished, cancelled }, controls, tell) =>
    finished || cancelled ? [] : [button("Cancel conversation", () => cancel(conversation_id, controls, tell))],
  draw({ spans, at, cancelled, finished, truncated, searched_all }) {
    const start = Math.min(...spans.map((each) => new Date(each.at)));
    const remarks = [
      cancelled ? "It was cancelled." : finished ? "It has finished." : "It has not finished.",
      truncated && "It is too long to show whole, so its start is left out.",
      !searched_all && "The inboxes are too long to search whole, so queued messages may be missing.",
    ];
    const items = spans.map((each) => [span("muted", `+${between(start, each.at)}`), drawSpan(each, at)]);
    return [muted(remarks.filter(Boolean).join(" ")), list(items, "The log holds none of its messages.", "tree")];
  },
};

function drawSpan({ agent, type, state, depth, attempts, unfinished, dead_letter_id }, now) {
  const took = unfinished ? timing(state, unfinished, now) : duration(attempts.at(-1).ms);
  const more = unfinished
    ? journalOpener(unfinished)
    : dead_letter_id && opener("Dead letter", "letter", { id: dead_letter_id });
  const heading = facts(name(agent), type, badge(state), span("muted", took), more && span("openers", more));
  const notes = attempts
    .filter(({ error }) => error)
    .map(({ attempt, error }) => muted(`Attempt ${attempt} failed: ${error}`));
  if (unfinished) {
    const { why, unhosted, compensations } = unfinished;
    notes.push(
      why && !(state === "retrying" && notes.length) && muted(why),
      unhosted && paragraph("bad", `No live worker hosts ${agent.split("/")[0]}. Start one.`),
      compensating(compensations),
    );
  }
  const body = element("div", {}, heading, ...notes.filter(Boolean));
  body.style.setProperty("--depth", Math.min(depth, DEEPEST));
  return body;
}

async function cancel(conversation, controls, tell) {
  if (!confirm("Stop all of this conversation's work? This cannot be undone.")) return;
  controls.disabled = true;
  try {
    await post(`cancel?${query({ conversation })}`);
    tell(paragraph("good", "Cancelled. What was committed before stays."));
  } catch (problem) {
    tell(paragraph("bad", `${problem.message} ${problem.passing ? "It may or may not be" : "It was not"} cancelled.`));
  }
  controls.disabled = false;
  announce();
}
