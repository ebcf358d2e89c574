import { type EventOptions, follow } from "./events.js";
import type { CallOptions, Http } from "./http.js";
import type { Content, Question, Receipt, Reply, Transcript, UserEvent } from "./types.js";

export interface ChatOptions extends CallOptions {
  /** An agent's id. Without one, the guild's routes and its default target decide. */
  target?: string;
  /** A repeat under the same key starts no second turn. */
  idempotencyKey?: string;
}

/** The user's main thread. Get it from `GuildClient.thread()`. */
export class MainThread {
  protected readonly http: Http;
  protected readonly query: { thread?: string };

  constructor(http: Http, id?: string) {
    this.http = http;
    this.query = { thread: id };
  }

  /** Start a turn. Its answer comes as an event. */
  send(content: Content, options: ChatOptions = {}): Promise<Receipt> {
    return this.#chat(content, options, undefined);
  }

  /** Start a turn, and wait for its answer. */
  ask(content: Content, options: ChatOptions = {}): Promise<Reply> {
    return this.#chat(content, options, "true");
  }

  #chat<T>(given: Content, { target, ...options }: ChatOptions, wait: string | undefined): Promise<T> {
    const content = Array.isArray(given)
      ? given.map((part) => (part.type === "file" ? { ...part, media_type: part.mediaType } : part))
      : given;
    return this.http.call("POST", "chat", {
      ...options,
      query: { wait },
      body: { content, target, ...this.query },
    });
  }

  transcript(options?: CallOptions): Promise<Transcript> {
    return this.http.call("GET", "transcript", { ...options, query: this.query });
  }

  /** This thread's open questions, oldest first. */
  async questions(options?: CallOptions): Promise<Question[]> {
    const open = await this.http.call<Question[]>("GET", "questions", { ...options, query: this.query });
    return open.filter(({ threadId }) => threadId === (this.query.thread ?? null));
  }

  /** This thread's events. They are as those of `GuildClient.events`. */
  async *events(options: EventOptions = {}): AsyncGenerator<UserEvent, void> {
    for await (const event of follow(this.http, this.query.thread, options)) {
      // The gateway can pick out any thread but the main one.
      if (this.query.thread !== undefined) yield event;
      else if (event.kind === "ready")
        yield { ...event, questions: event.questions.filter((each) => !each.threadId) };
      else if (!event.thread) yield event;
    }
  }

  /** Cancel the open turn and those queued behind it. */
  cancel(options?: CallOptions): Promise<void> {
    return this.http.call("POST", "cancel", { ...options, query: this.query });
  }

  /** Empty the transcript and the history. */
  clear(options?: CallOptions): Promise<void> {
    return this.http.call("DELETE", "transcript", { ...options, query: this.query });
  }
}

/** One of the user's other threads. It begins with its first message. */
export class Thread extends MainThread {
  constructor(
    http: Http,
    readonly id: string,
  ) {
    super(http, id);
  }

  rename(title: string, options?: CallOptions): Promise<void> {
    return this.http.call("PATCH", `threads/${encodeURIComponent(this.id)}`, { ...options, body: { title } });
  }

  /** Cancel its turns, and remove all that the guild keeps for it. */
  delete(options?: CallOptions): Promise<void> {
    return this.http.call("DELETE", `threads/${encodeURIComponent(this.id)}`, options);
  }
}
