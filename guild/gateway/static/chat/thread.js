// One thread as the gateway has it: the stored transcript, continued by the events after its cursor.
// An event changes it here as it changes the stored one, which is why all tabs agree. Nothing here touches the page.

const MOST_ENTRIES = 1000;
/** Any other kind, such as a model's use of a tool, would be missing after a reload. */
const TRANSCRIBED = new Set(["message", "response", "alert", "question", "question_closed"]);

export class Thread {
  /** Each has a `key`, which is the same whether it was stored or came as an event. */
  entries = [];
  /** The conversations of the open turn and of those queued behind it. */
  turns;
  #drafts;
  #counts = new Map();

  /** `id` is null for the main thread. The rest is what `GET /v1/transcript` gives. */
  constructor(id, { entries = [], turns = [], drafts = {} } = {}) {
    this.id = id;
    this.turns = new Set(turns);
    this.#drafts = new Map(Object.entries(drafts));
    for (const entry of entries) this.#add(entry);
  }

  get openTurn() {
    return this.turns.values().next().value;
  }

  /** What has been streamed of the open turn's answer. */
  get draft() {
    return this.#drafts.get(this.openTurn) ?? "";
  }

  apply(event) {
    const { kind, conversation_id: conversation } = event;
    const draft = this.#drafts.get(conversation) ?? "";
    if (kind === "chunk") return this.#drafts.set(conversation, draft + event.text);
    if (kind === "reset") return this.#drafts.delete(conversation);
    if (!TRANSCRIBED.has(kind)) return;
    if (kind === "message") this.turns.add(conversation);
    if (event.ends_turn) {
      if (kind === "alert" && draft) this.#add({ kind: "stopped", text: draft, conversation_id: conversation });
      this.#drafts.delete(conversation);
      this.turns.delete(conversation);
    }
    this.#add(kind === "question_closed" && event.message.answered ? { ...event, kind: "answer" } : event);
  }

  #add(entry) {
    const name = `${entry.kind} ${entry.conversation_id} ${entry.text.length} ${entry.text.slice(0, 200)}`;
    this.#counts.set(name, (this.#counts.get(name) ?? 0) + 1);
    this.entries.push({ ...entry, key: `${this.#counts.get(name)} ${name}` });
    if (this.entries.length > MOST_ENTRIES) this.entries.shift();
  }
}
