// Retries and discards dead letters, and says what really became of each.

import { counted, number } from "./format.js";
import { post } from "./operator.js";
import { button, paragraph } from "./parts.js";

const AT_ONCE = 200;
const ACTIONS = [
  { label: "Retry", past: "Retried", path: "dead/retry", className: "primary", hint: "Start from the top" },
  { label: "Resume", past: "Resumed", path: "dead/retry", resume: true, hint: "Go on from the last checkpoint" },
  { label: "Discard", past: "Discarded", path: "dead/discard", warns: true, hint: "Delete for good" },
];

/** What became of each dead letter that this page has acted on, by id: a `label`, and whether it is `done`. */
export const fates = new Map();

/** Tells the views that the guild has changed. */
export const announce = () => document.dispatchEvent(new Event("acted"));

/**
 * A button for each action. `chosen()` gives the ids, `controls` is the fieldset to disable meanwhile, and
 * `tell` gets the paragraphs that report first the progress and then the result.
 */
export function letterButtons(chosen, controls, tell) {
  return ACTIONS.map((action) => {
    const onclick = async () => {
      const ids = chosen();
      const question = `${action.label} ${counted(ids.length, "dead letter")}${action.warns ? " for good" : ""}?`;
      if ((action.warns || ids.length > 1) && !confirm(question)) return;
      controls.disabled = true;
      const report = await act(action, ids, tell);
      controls.disabled = false;
      tell(...report);
      announce();
    };
    return Object.assign(button(action.label, onclick, action.className), { title: action.hint });
  });
}

async function act({ past, path, resume }, ids, tell) {
  let done = 0;
  const [refusals, interruption] = [[], []];
  for (let start = 0; start < ids.length; start += AT_ONCE) {
    tell(paragraph("muted", `${past} ${number(done)} of ${number(ids.length)} so far…`));
    const some = ids.slice(start, start + AT_ONCE);
    const result = await post(path, { ids: some, resume }).catch((problem) => problem);
    if (result instanceof Error) {
      // A call that got no proper answer may still have been carried out.
      const unsure = result.passing ? some : [];
      for (const id of unsure) fates.set(id, { label: "unknown" });
      interruption.push(interrupted(result, past, unsure.length, ids.length - start - unsure.length));
      break;
    }
    done += result.done.length;
    for (const id of result.done) fates.set(id, { label: past.toLowerCase(), done: true });
    for (const [id, error] of Object.entries(result.errors)) {
      fates.set(id, { label: `not ${past.toLowerCase()}` });
      refusals.push({ kind: error.replaceAll(id, ""), error });
    }
  }
  const reasons = [...Map.groupBy(refusals, ({ kind }) => kind).values()].map(
    (alike) => alike[0].error + (alike.length > 1 ? ` The same goes for ${number(alike.length - 1)} more.` : ""),
  );
  const summary = done > 0 && paragraph("good", `${past} ${counted(done, "dead letter")}.`);
  return [summary, ...[...reasons, ...interruption].map((text) => paragraph("bad", text))];
}

function interrupted(problem, past, unsure, untried) {
  return [
    problem.message,
    unsure && `${counted(unsure, "dead letter")} may or may not have been ${past.toLowerCase()}. Refresh to see.`,
    untried && `${counted(untried, "dead letter")} stayed untouched.`,
  ]
    .filter(Boolean)
    .join(" ");
}
