// The operator's console: signs in, keeps the status fresh, and shows the view that the address names.

import { byId } from "../dom.js";
import { Problem } from "../session.js";
import { signIn } from "../sign-in.js";
import { deadLetters } from "./dead-letters.js";
import { closeDetails, openDetails } from "./details.js";
import * as format from "./format.js";
import { handlers, instances } from "./instances.js";
import { read, session } from "./operator.js";
import { showOverview } from "./overview.js";
import { badge, update } from "./parts.js";
import { Poll } from "./poll.js";

const LISTINGS = new Map(Object.entries({ dead: deadLetters, handlers, instances }));

let poll = null;
let status = null;

async function readOverview() {
  if (!session.kind) await session.about();
  if (session.kind === "token" && !session.credential) throw new Problem({ status: 401, detail: "" });
  return read("overview");
}

function show(overview) {
  const isFirst = !status;
  status = overview.status;
  update(byId("name"), status.name);
  document.title = `${status.name} console`;
  if (isFirst) {
    setSignedIn(true);
    showView();
  }
  showOverview(overview);
}

/** Old figures stay legible, but the page no longer vouches for the guild's health. */
function report({ age, problem }) {
  if ([401, 403].includes(problem?.status) && ["token", "host"].includes(session.kind)) return signInAgain(problem);
  const verdict = problem ? "unknown" : status && (status.healthy ? "healthy" : "needs attention");
  update(byId("verdict"), verdict && badge(verdict));
  update(byId("age"), age !== null && `Updated ${format.age(age)} ago`);
  byId("stale").hidden = !problem;
  update(byId("stale-reason"), problem?.message);
  update(byId("stale-age"), age !== null && `The figures are ${format.age(age)} old.`);
}

async function signInAgain(problem) {
  poll.stop();
  status = null;
  setSignedIn(false);
  closeDetails();
  report({ age: null });
  await signIn(session, problem.message);
  start();
}

function setSignedIn(signedIn) {
  byId("console").hidden = byId("find").hidden = !signedIn;
  byId("sign-out").hidden = !signedIn || session.kind !== "token";
}

/** The address ends in a view and its filters, as in `#dead?agent=cards`. */
function showView() {
  if (!status) return;
  const [named, filters] = location.hash.slice(1).split("?");
  const current = LISTINGS.has(named) ? named : "overview";
  for (const link of byId("views").children) {
    const view = link.hash.slice(1);
    link.ariaCurrent = view === current ? "page" : null;
    byId(`${view}-view`).hidden = view !== current;
  }
  const agents = status.agents.map((agent) => agent.id);
  LISTINGS.get(current)?.open(Object.fromEntries(new URLSearchParams(filters)), agents);
}

function start() {
  poll = new Poll({ read: readOverview, show, report });
}

window.addEventListener("hashchange", showView);
document.addEventListener("acted", () => poll.now());
byId("find").onsubmit = (event) => {
  event.preventDefault();
  openDetails("trace", { conversation: byId("conversation").value.trim() });
};
byId("sign-out").onclick = () => {
  session.credential = "";
  location.reload();
};

start();
