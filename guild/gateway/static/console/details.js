// The dialog that shows one trace, dead letter, instance or journal, and keeps it fresh.
//
// A kind of details has `title(about)`, `read(about)` and `draw(found, about)`. It may have
// `actions(found, controls, tell)`, which gives buttons, and be `unchanging`, so that it is read only once.

import { byId } from "../dom.js";
import * as format from "./format.js";
import { instanceDetails, journalDetails } from "./instances.js";
import { letterDetails } from "./letter.js";
import { update } from "./parts.js";
import { Poll } from "./poll.js";
import { empty, redraw } from "./steady.js";
import { traceDetails } from "./trace.js";

const KINDS = { trace: traceDetails, letter: letterDetails, instance: instanceDetails, journal: journalDetails };

const [dialog, controls] = [byId("details"), byId("details-actions")];
/** What was opened from what, for Back. The last one is shown. */
let trail = [];
let poll = null;
let showActions = null;

export function openDetails(kind, about) {
  if (!dialog.open) trail = [];
  trail.push({ kind: KINDS[kind], about });
  showLast();
}

export const closeDetails = () => dialog.close();

function showLast() {
  const shown = trail.at(-1);
  const { kind, about } = shown;
  poll?.stop();
  showActions = null;
  byId("details-title").textContent = kind.title(about);
  byId("details-back").hidden = trail.length === 1;
  for (const part of ["actions", "age", "result", "problem", "body"]) empty(byId(`details-${part}`));
  if (!dialog.open) dialog.showModal();
  if (!dialog.contains(document.activeElement)) dialog.querySelector("[autofocus]").focus();

  // A slow action must not report under a later title.
  const tell = (...paragraphs) => trail.at(-1) === shown && update(byId("details-result"), ...paragraphs);
  poll = new Poll({
    read: () => kind.read(about),
    show(found) {
      if (kind.unchanging) poll.stop();
      showActions = () => update(controls, ...(kind.actions?.(found, controls, tell) ?? []));
      showActions();
      redraw(byId("details-body"), ...kind.draw(found, about));
    },
    report({ age, problem }) {
      update(byId("details-problem"), problem?.message);
      update(byId("details-age"), age !== null && !kind.unchanging && `Updated ${format.age(age)} ago`);
    },
  });
}

document.addEventListener("click", ({ target }) => {
  const opener = target.closest("button.link");
  if (opener) openDetails(opener.name, Object.fromEntries(new URLSearchParams(opener.value)));
});
document.addEventListener("acted", () => {
  showActions?.();
  poll?.now();
});
byId("details-back").onclick = () => {
  trail.pop();
  showLast();
};
// The event comes a moment after the closing, by when the dialog may be open again.
dialog.onclose = () => dialog.open || poll.stop();
