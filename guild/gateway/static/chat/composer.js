// The box in which a message is written. Each thread has its own text and files in it.

import { byId, element } from "../dom.js";
import { inWords, nameOf, partOf, roomBeside } from "./files.js";

export class Composer {
  maxMessageBytes = Infinity;
  #drafts = new Map();
  #threadId = null;
  /** Picks and sends take turns, so that a message waits for the files that are being read. */
  #queue = Promise.resolve();
  #send;
  #report;

  /** `send` gets the body for `POST /v1/chat`. `report` gets what is wrong, or "". */
  constructor(send, report) {
    this.#send = send;
    this.#report = report;
    const [form, text, picker] = [byId("composer"), byId("text"), byId("files")];
    form.onsubmit = (event) => {
      event.preventDefault();
      const [threadId, typed, target] = [this.#threadId, text.value.trim(), byId("target").value || null];
      this.#draft().text = text.value = "";
      this.focus();
      this.#inTurn(() => this.#submit(threadId, typed, target));
    };
    text.oninput = () => (this.#draft().text = text.value);
    text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#pick([...picker.files]);
      picker.value = "";
    };
    // Text that is copied from an office program comes with a picture of itself.
    text.onpaste = (event) => event.clipboardData.getData("text") || this.#pickFrom(event, event.clipboardData);
    document.ondrop = (event) => this.#pickFrom(event, event.dataTransfer);
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  offer(agents) {
    const picker = byId("target");
    const chosen = picker.value;
    const options = agents.map(({ id, name, description }) =>
      Object.assign(new Option(name, id, false, id === chosen), { title: description }),
    );
    picker.replaceChildren(new Option("Any agent", ""), ...options);
    picker.hidden = agents.every((agent) => agent.default);
    if (agents.length === 1 && !agents[0].default && !chosen) picker.value = agents[0].id;
  }

  switchTo(threadId) {
    this.#threadId = threadId;
    this.#draw();
  }

  /** Puts a message that was not sent back into its thread's box, in front of what has been written since. */
  takeBack({ thread, content }) {
    const parts = typeof content === "string" ? [{ type: "text", text: content }] : content;
    const draft = this.#draft(thread);
    draft.text = [parts.find((part) => part.type === "text")?.text ?? "", draft.text].join("\n").trim();
    draft.files.unshift(...parts.filter((part) => part.type !== "text"));
    this.#draw();
  }

  focus() {
    byId("text").focus();
  }

  #draft(threadId = this.#threadId) {
    if (!this.#drafts.has(threadId)) this.#drafts.set(threadId, { text: "", files: [] });
    return this.#drafts.get(threadId);
  }

  #inTurn(work) {
    this.#queue = this.#queue
      .then(work)
      .catch((error) => this.#report(error.message))
      .then(() => this.#draw());
  }

  #submit(thread, text, target) {
    const files = this.#draft(thread).files.splice(0);
    if (!text && !files.length) return;
    const body = {
      content: files.length ? [...(text ? [{ type: "text", text }] : []), ...files] : text,
      target,
      thread,
    };
    const over = new Blob([JSON.stringify(body)]).size - this.maxMessageBytes;
    this.#report(
      over > 0 ? `This message is ${inWords(over, Math.ceil)} too large. Shorten it, or send it in parts.` : "",
    );
    if (over > 0) this.takeBack(body);
    else this.#send(body);
  }

  #pickFrom(event, { files }) {
    if (!files.length) return true;
    event.preventDefault();
    return this.#pick([...files]);
  }

  #pick(picked) {
    const { files } = this.#draft();
    this.#inTurn(async () => {
      const refused = [];
      for (const file of picked) {
        if (file.size <= roomBeside(files, this.maxMessageBytes)) files.push(await partOf(file));
        else refused.push(`${file.name} (${inWords(file.size, Math.ceil)})`);
      }
      const most = inWords(roomBeside([], this.maxMessageBytes), Math.floor);
      const limit = `The files of one message may have ${most} together.`;
      this.#report(refused.length ? `Not attached: ${refused.join(", ")}. ${limit}` : "");
      this.focus();
    });
  }

  #draw() {
    const { text, files } = this.#draft();
    if (byId("text").value !== text) byId("text").value = text;
    const chips = files.map((file) => {
      const onclick = () => {
        files.splice(files.indexOf(file), 1);
        this.#draw();
        this.focus();
      };
      const remove = element("button", { type: "button", ariaLabel: `Remove ${nameOf(file)}`, onclick }, "×");
      return element("li", {}, element("span", { dir: "auto" }, nameOf(file)), remove);
    });
    byId("attached").replaceChildren(...chips);
  }
}
