// The list of dead letters, with its filters and a selection that can span pages.

import { byId, element } from "../dom.js";
import { fates, letterButtons } from "./actions.js";
import { number } from "./format.js";
import { letterParts } from "./letter.js";
import { Listing } from "./listing.js";
import { read } from "./operator.js";
import { badge, list, muted, offer, paragraph, span, update } from "./parts.js";

const IDS_AT_ONCE = 500;

const controls = byId("selection-controls");
const tell = (...paragraphs) => update(byId("selection-result"), ...paragraphs);
const checkboxes = () => [...byId("dead-view").querySelectorAll("li input")];
let selected = new Set();

export const deadLetters = new Listing("dead", {
  prepare() {
    selected = new Set();
    tell();
    showFilters([]);
    showSelection([]);
  },
  draw({ items, counts, counted_all, at }) {
    const matching = showFilters(counts);
    byId("select-all").textContent = `Select all ${number(matching)}${counted_all ? "" : "+"}`;
    byId("selection").hidden = !matching && !items.length;
    const rows = list(
      items.map((letter) => row(letter, at)),
      "",
    );
    showSelection(rows.querySelectorAll("input"));
    return items.length ? rows : null;
  },
});

function row(letter, now) {
  const ariaLabel = `Select ${letter.type} at ${letter.agent}, ${letter.id}`;
  const parts = letterParts(letter, now);
  parts.at(-1).append(span("fate"));
  return [element("input", { type: "checkbox", value: letter.id, ariaLabel }), element("div", {}, ...parts)];
}

/** Each choice says how many letters it would give, with the other filter as it is. Returns how many match. */
function showFilters(counts) {
  const { filters, form } = deadLetters;
  const fits = (count, field) => !filters[field] || count[field] === filters[field];
  const total = (some) => some.reduce((sum, { count }) => sum + count, 0);
  for (const [field, other] of Object.entries({ agent: "reason", reason: "agent" })) {
    const possible = counts.filter((count) => fits(count, other));
    const groups = [["", possible], ...Map.groupBy(possible, (count) => count[field])];
    const choices = groups.map(([value, some]) => [value, `${value || "All"} (${number(total(some))})`]);
    offer(form.elements[field], new Map(choices), filters[field] ?? "");
  }
  return total(counts.filter((count) => fits(count, "agent") && fits(count, "reason")));
}

/** A letter that was dealt with keeps its row until the next read, and the row says what became of it. */
function showSelection(boxes = checkboxes()) {
  for (const id of selected) if (fates.get(id)?.done) selected.delete(id);
  for (const box of boxes) {
    const fate = fates.get(box.value);
    Object.assign(box, { checked: selected.has(box.value), disabled: Boolean(fate?.done) });
    update(box.parentElement.querySelector(".fate"), fate && badge(fate.label, fate.done ? "good" : "wary"));
  }
  byId("selected").textContent = `${number(selected.size)} selected`;
  for (const action of [byId("select-none"), ...byId("selection-actions").children]) action.disabled = !selected.size;
}

/** It collects ids, so an action never takes a letter that came after the operator had seen the count. */
async function selectAll() {
  const [filling, filters] = [selected, deadLetters.filters];
  controls.disabled = true;
  try {
    let cursor = null;
    do {
      tell(muted("Selecting…"));
      const page = await read("dead", { ...filters, cursor, limit: IDS_AT_ONCE });
      for (const { id } of page.items) filling.add(id);
      showSelection();
      cursor = page.next;
    } while (cursor && filling === selected);
    tell();
  } catch (problem) {
    tell(paragraph("bad", `${problem.message} Not all are selected.`));
  }
  controls.disabled = false;
}

// Pages come newest first, and messages must go back to their inboxes in their old order.
const oldestFirst = () => [...selected].sort(new Intl.Collator("en", { numeric: true }).compare);

byId("selection-actions").append(...letterButtons(oldestFirst, controls, tell));
byId("select-all").onclick = selectAll;
byId("select-page").onclick = () => {
  for (const box of checkboxes()) selected.add(box.value);
  showSelection();
};
byId("select-none").onclick = () => {
  selected.clear();
  showSelection();
};
byId("dead-view").addEventListener("change", ({ target }) => {
  if (target.type !== "checkbox") return;
  if (target.checked) selected.add(target.value);
  else selected.delete(target.value);
  showSelection();
});
document.addEventListener("acted", () => showSelection());
