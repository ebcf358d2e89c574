// The list of the user's threads. The one that is shown is in the address, so a reload and the Back button work.

import { byId, element, showOnly } from "../dom.js";
import { randomId } from "./outbox.js";

export const shownThread = () => new URLSearchParams(location.hash.slice(1)).get("thread") || null;
export const addressOf = (threadId) => `#${threadId ? new URLSearchParams({ thread: threadId }) : ""}`;

export class Sidebar {
  /** What `GET /v1/threads` gives. */
  threads = [];
  #links = new Map();

  /** `onPick` is called when the user picks a thread, even the one that is shown. */
  constructor(onPick) {
    const picked = () => {
      byId("menu").ariaExpanded = "false";
      onPick();
    };
    byId("menu").onclick = ({ currentTarget: menu }) => (menu.ariaExpanded = menu.ariaExpanded !== "true");
    byId("threads").onclick = ({ target }) => {
      if (target.closest("a")) picked();
    };
    byId("new-thread").onclick = () => {
      location.hash = addressOf(randomId());
      picked();
    };
  }

  titleOf(threadId) {
    const listed = this.threads.find(({ id }) => id === threadId);
    return threadId === null ? "Main chat" : listed ? listed.title || "Untitled" : "New chat";
  }

  draw(shown, questions) {
    const ids = this.threads.map(({ id }) => id);
    const asking = new Set(questions.map((question) => question.thread_id));
    const links = new Map();
    for (const id of new Set([null, ...(ids.includes(shown) ? [] : [shown]), ...ids])) {
      const link =
        this.#links.get(id) ?? element("a", { href: addressOf(id) }, element("span", { dir: "auto" }), badge());
      const title = this.titleOf(id);
      if (link.title !== title) link.title = link.firstChild.textContent = title;
      link.lastChild.hidden = !asking.has(id);
      link.ariaCurrent = id === shown ? "page" : null;
      links.set(id, link);
    }
    showOnly(byId("threads"), [...links.values()]);
    this.#links = links;

    asking.delete(shown);
    byId("menu").classList.toggle("asking", asking.size > 0);
    byId("thread-title").textContent = this.titleOf(shown);
    byId("rename").hidden = byId("delete").hidden = !ids.includes(shown);
    byId("clear").hidden = shown !== null && !ids.includes(shown);
  }
}

const badge = () => element("span", { className: "badge", role: "img", ariaLabel: "Needs your answer" }, "?");
