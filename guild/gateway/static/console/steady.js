// Keeps live rows still while somebody aims at one, so that a click lands on the row that they read.

import { update } from "./parts.js";

const ROW = ":is(li, tr):has(button)";
/** On a touch screen `:hover` stays where the last tap was, and would hold a list for ever. */
const canHover = matchMedia("(hover: hover)");
const postponed = new Map();

const isAimedAt = (panel) =>
  Boolean(panel.querySelector(`${ROW} :focus-visible`) || (canHover.matches && panel.querySelector(`${ROW}:hover`)));

/** Like `update`, but put off for as long as one of the panel's rows has the pointer or the focus. */
export function redraw(panel, ...children) {
  const held = isAimedAt(panel);
  panel.classList.toggle("held", held);
  if (held) return postponed.set(panel, children);
  postponed.delete(panel);
  update(panel, ...children);
}

export function empty(panel) {
  panel.replaceChildren();
  redraw(panel);
}

/** A panel that grew or shrank would move the rows below it, so those above an aimed row keep their height. */
function settle() {
  for (const column of document.querySelectorAll(".column")) {
    const sections = [...column.children];
    const aimed = sections.findLastIndex(isAimedAt);
    sections.forEach((section, index) => {
      if (index >= aimed) section.style.height = "";
      else section.style.height ||= `${section.getBoundingClientRect().height}px`;
    });
  }
  for (const [panel, children] of postponed) redraw(panel, ...children);
}

for (const event of ["pointerover", "pointerout", "focusin", "focusout"]) {
  document.addEventListener(event, () => requestAnimationFrame(settle));
}
