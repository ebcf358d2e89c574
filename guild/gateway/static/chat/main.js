// The chat page. Each connection starts from the stored transcript and follows the events after its cursor.
// Whatever else happens, a lost socket, a change of thread or a thread that was cleared, it starts again.

import { byId } from "../dom.js";
import { backOff, Session } from "../session.js";
import { signIn } from "../sign-in.js";
import { Composer } from "./composer.js";
import { closeDialogs, confirmFirst } from "./dialogs.js";
import { follow } from "./feed.js";
import { Outbox } from "./outbox.js";
import { Questions } from "./questions.js";
import { Scroller } from "./scroller.js";
import { addressOf, Sidebar, shownThread } from "./sidebar.js";
import { Thread } from "./thread.js";
import { Transcript } from "./transcript.js";

const session = new Session();
const scroller = new Scroller(byId("scroller"));
const composer = new Composer(send, report);
const sidebar = new Sidebar(() => composer.focus());
const outbox = new Outbox(session, { changed: draw, refused });
const questions = new Questions((id, value) =>
  session.insist("POST", `v1/questions/${encodeURIComponent(id)}`, { value }),
);
const transcript = new Transcript(byId("log"), questions, outbox, takeBack);

let thread = new Thread(null);
/** Aborting it makes the page start again at once. */
let connection = new AbortController();
let failures = 0;
/** Whether the user, the agents and the limits have been read since the last failure. */
let introduced = false;

const inThread = (path, id = thread.id) => (id ? `${path}?${new URLSearchParams({ thread: id })}` : path);

function report(text) {
  byId("problem").textContent = text;
}

function setStatus(text, trouble = "") {
  Object.assign(byId("status"), { textContent: text, className: text === "Connected" ? "live" : "" });
  if (byId("trouble").textContent !== trouble) byId("trouble").textContent = trouble;
}

function setSignedIn(signedIn) {
  const appears = signedIn && byId("chat").hidden;
  byId("chat").hidden = byId("who").hidden = byId("menu").hidden = !signedIn;
  if (appears) composer.focus();
}

function draw() {
  const asked = questions.of(thread.id);
  const focused = byId("log").contains(document.activeElement) && document.activeElement;
  transcript.draw(thread);
  sidebar.draw(thread.id, questions.all);
  if (focused && !focused.isConnected) composer.focus();
  byId("stop").hidden = !thread.openTurn;
  byId("asking").hidden = !asked.length;
  const count = asked.length > 1 ? `${asked.length} questions need` : "A question needs";
  const blocking = asked.some((question) => question.conversation_id === thread.openTurn);
  byId("asking-text").textContent = asked.length
    ? `${count} your answer.${blocking ? " New messages wait for it." : ""}`
    : "";
}

// Sending

function send(body) {
  outbox.add(body);
  scroller.toEnd();
}

function takeBack(item) {
  outbox.remove((each) => each === item);
  composer.takeBack(item.body);
}

function refused(body, problem) {
  if (problem.code === "other_user") return leave();
  composer.takeBack(body);
  report(`Not sent: ${problem.message}`);
}

// Following

/** A fresh page is the one sure way to leave nothing of a user behind. */
function leave() {
  setSignedIn(false);
  outbox.remove(() => true);
  history.replaceState(null, "", location.pathname + location.search);
  location.reload();
  return new Promise(() => {});
}

async function introduce() {
  if (!session.kind) {
    document.title = byId("name").textContent = (await session.about()).name;
    byId("sign-out").hidden = session.kind === "host";
  }
  if (session.kind !== "host" && !session.credential) await signIn(session);
  const [me, agents, limits] = await Promise.all(
    ["me", "agents", "limits"].map((path) => session.call("GET", `v1/${path}`)),
  );
  composer.offer(agents);
  composer.maxMessageBytes = limits.max_message_bytes;
  if (!session.user) {
    session.user = byId("who").textContent = me.user_id;
    outbox.restore();
  }
  introduced = true;
}

async function connect(signal) {
  if (!introduced) await introduce();
  const { id } = thread;
  const [stored, threads] = await Promise.all(
    [inThread("v1/transcript"), "v1/threads"].map((path) => session.call("GET", path)),
  );
  if (signal.aborted) return;
  thread = new Thread(id, stored);
  sidebar.threads = threads;
  questions.set([...questions.all.filter((question) => question.thread_id !== id), ...stored.questions]);
  outbox.settle(stored.entries);
  byId("log").ariaBusy = null;
  draw();
  setSignedIn(true);
  await follow(session, stored.cursor, signal, take);
}

function take(frame) {
  const shown = frame.thread === thread.id;
  if (frame.kind === "ready") return begin(frame);
  if (frame.kind === "changed") return connection.abort();
  if (shown) thread.apply(frame);
  if (frame.kind === "chunk" || frame.kind === "reset") return shown && transcript.drawDraft(thread);
  if (frame.thread) moveToTop(frame.thread);
  if (frame.kind === "message") outbox.notice(frame);
  questions.apply(frame);
  draw();
}

function begin(ready) {
  if (ready.user_id !== session.user) return leave();
  failures = 0;
  questions.set(ready.questions);
  outbox.retryNow();
  setStatus("Connected");
  draw();
}

/** Only the gateway knows the title of a thread that is new. */
function moveToTop(id) {
  const known = sidebar.threads.find((each) => each.id === id);
  if (known) sidebar.threads = [known, ...sidebar.threads.filter((each) => each !== known)];
  else connection.abort();
}

async function recover(problem, signal) {
  introduced = false;
  if (problem.code === "other_user") await leave();
  if (problem.status === 401) {
    setSignedIn(false);
    closeDialogs();
    setStatus("");
    return signIn(session, problem.message);
  }
  // What is likely to pass is not worth a banner until it has lasted.
  const passing = problem.passing || problem.code === "cursor_expired";
  setStatus(passing ? "Reconnecting…" : "Not connected", passing && failures < 3 ? "" : problem.message);
  const woken = new Promise((wake) => (signal.onabort = window.ononline = wake));
  await Promise.race([backOff(failures++), woken]);
}

async function stayConnected() {
  for (;;) {
    const { signal } = (connection = new AbortController());
    await connect(signal).catch((problem) => recover(problem, signal));
  }
}

function showThread() {
  thread = new Thread(shownThread());
  byId("log").ariaBusy = "true";
  closeDialogs();
  composer.switchTo(thread.id);
  report("");
  draw();
  scroller.toEnd();
  connection.abort();
}

// Buttons

byId("stop").onclick = () => {
  composer.focus();
  session.call("POST", inThread("v1/cancel")).catch((problem) => report(`Not stopped: ${problem.message}`));
};
byId("show-question").onclick = () => byId("log").querySelector(".question").focus();
byId("sign-out").onclick = () => {
  session.credential = "";
  leave();
};
confirmFirst("rename", () => {
  const path = `v1/threads/${encodeURIComponent(thread.id)}`;
  byId("new-title").value = sidebar.titleOf(thread.id);
  byId("new-title").select();
  return () => session.call("PATCH", path, { title: byId("new-title").value });
});
confirmFirst("clear", () => () => session.call("DELETE", inThread("v1/transcript")));
confirmFirst("delete", () => async () => {
  const { id } = thread;
  outbox.remove(({ body }) => body.thread === id);
  await session.call("DELETE", `v1/threads/${encodeURIComponent(id)}`);
  location.replace(addressOf(null));
});
confirmFirst("forget", () => async () => {
  outbox.remove(() => true);
  await session.call("DELETE", "v1/history");
  leave();
});

window.onhashchange = showThread;
showThread();
stayConnected();
