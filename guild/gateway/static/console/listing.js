// A view of a long list, a page at a time. Its rows change only when the operator asks.

import { byId, element } from "../dom.js";
import { clock } from "./format.js";
import { query, read } from "./operator.js";
import { button, muted, paragraph, span } from "./parts.js";

export class Listing {
  filters = {};
  #view;
  #options;
  #rows;
  /** The cursor of each page up to the one that is shown. */
  #cursors = [null];
  #next = null;
  #turn = 0;
  #position = span("muted");
  #previous = button("Previous", () => this.load(this.#cursors.slice(0, -1)));
  #following = button("Next", () => this.load([...this.#cursors, this.#next]));

  /**
   * `view` names both the section and the route. `prepare(filters, agents)` fills the form, and may add
   * default filters. `draw(page)` gives the rows, or null for a page that has none.
   */
  constructor(view, options) {
    [this.#view, this.#options] = [view, options];
    const section = byId(`${view}-view`);
    this.form = section.querySelector("form");
    this.#rows = section.querySelector(".rows");
    const refresh = button("Refresh", () => this.load(this.#cursors));
    this.#position.role = "status";
    this.form.append(element("div", { className: "pager" }, this.#position, refresh, this.#previous, this.#following));
    this.form.onchange = this.form.onsubmit = (event) => {
      event.preventDefault();
      location.hash = `${view}?${query(Object.fromEntries(new FormData(this.form)))}`;
    };
  }

  open(filters, agents) {
    this.filters = filters;
    this.#options.prepare(filters, agents);
    this.#rows.replaceChildren();
    this.#next = null;
    this.#cursors = [null];
    this.load([null]);
  }

  async load(cursors) {
    const turn = ++this.#turn;
    this.#position.textContent = "Reading…";
    const page = await read(this.#view, { ...this.filters, cursor: cursors.at(-1) }).catch((problem) => problem);
    // A slow answer must not show its rows under later filters.
    if (turn !== this.#turn) return;
    if (page instanceof Error) {
      this.#position.textContent = "";
      this.#rows.replaceChildren(Object.assign(paragraph("problem", page.message), { role: "alert" }));
    } else {
      [this.#cursors, this.#next] = [cursors, page.next];
      this.#position.textContent = `Page ${cursors.length}, read at ${clock(page.at)}`;
      const none = page.next
        ? "None so far. Next searches further."
        : cursors.length > 1
          ? "No more."
          : "There are none.";
      this.#rows.replaceChildren(this.#options.draw(page) ?? muted(none));
    }
    this.#previous.disabled = this.#cursors.length === 1;
    this.#following.disabled = !this.#next;
  }
}
