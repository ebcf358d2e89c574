/** The `Context` that handlers get. `context.ts` documents it. */

import { createHash } from "node:crypto";
import type { Duration } from "../duration.js";
import { DefinitionError, type GuildError, InvalidMessage, InvalidValue } from "../errors.js";
import { jsonSchemaOf, type Unchecked, validate } from "../schema.js";
import { known } from "./agent.js";
import type {
  AskOptions,
  Context,
  Deferred,
  Gathered,
  RequestOptions,
  Step,
  StepOptions,
  WaitForOptions,
  WaitOptions,
} from "./context.js";
import { answerOf, type Call, type Run } from "./run.js";
import { scope } from "./scope.js";
import { rebuild, type WireError } from "./wire-errors.js";

const SENDING = ["delay", "at", "detach", "replyTo", "timeout"];
const ASKING = ["expect", "timeout", "signal", "pauseTimeouts"];

export class HandlerContext implements Context<unknown> {
  readonly id: string;
  readonly key: string;
  readonly sender: string | null;
  readonly topic: string | null;
  readonly userId: string | null;
  readonly threadId: string | null;
  readonly messageId: string;
  readonly conversationId: string;
  readonly inReplyTo: string | null;
  readonly audience: "user" | "asker" | null;
  readonly attempt: number;
  readonly #run: Run;
  #uuids = 0;

  constructor(
    run: Run,
    agentId: string,
    readonly props: Context["props"],
  ) {
    const { start } = run;
    this.#run = run;
    this.id = `${agentId}/${start.key}`;
    this.key = start.key;
    this.sender = start.sender;
    this.topic = start.topic;
    this.userId = start.user_id;
    this.threadId = start.thread_id;
    this.messageId = start.message_id;
    this.conversationId = start.conversation_id;
    this.inReplyTo = start.in_reply_to;
    this.audience = start.audience;
    this.attempt = start.attempt;
  }

  // Facts

  get state(): unknown {
    return this.#run.state;
  }

  set state(state: unknown) {
    this.#run.state = state;
  }

  get signal(): AbortSignal {
    return this.#run.signal;
  }

  now(): Date {
    return new Date(this.#run.now);
  }

  uuid(): string {
    return this.#stableUuid(`uuid ${++this.#uuids}`);
  }

  idempotencyKey(name: string): string {
    return this.#stableUuid(`step ${name}`);
  }

  #stableUuid(purpose: string): string {
    const hex = createHash("sha256").update(`${this.#run.start.seed}\n${purpose}`).digest("hex");
    return hex.replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, "$1-$2-4$3-8$4-$5");
  }

  patched(name: string): Promise<boolean> {
    return this.#run.call({ op: "patched", name });
  }

  // Sending

  async send(
    to: string,
    type: string,
    payload: unknown = {},
    options?: Partial<RequestOptions>,
  ): Promise<Unchecked> {
    if (!options) return this.#run.queue({ op: "send", to, type, payload });
    const { at, replyTo, ...rest } = known(options, SENDING, "ctx.send()");
    const call = { ...rest, op: "send", to, type, payload, at: at && timeOf(at), reply_to: replyTo };
    return replyTo === undefined ? this.#run.queue(call) : this.#run.call(call);
  }

  async publish(topic: string, type: string, payload: unknown = {}): Promise<void> {
    this.#run.queue({ op: "publish", topic, type, payload });
  }

  async emit(type: string, payload: unknown = {}): Promise<void> {
    this.#run.queue({ op: "emit", type, payload });
  }

  async forward(to: string, type?: string, payload: unknown = {}): Promise<void> {
    this.#run.queue({ op: "forward", to, type, payload });
  }

  defer(): Promise<Deferred> {
    return this.#run.call({ op: "defer" });
  }

  async reply(deferred: Deferred, answer: unknown): Promise<void> {
    this.#run.queue({ op: "reply", deferred, ...answerOf(answer) });
  }

  async cancel(conversationId: string): Promise<void> {
    this.#run.queue({ op: "cancel", conversation_id: conversationId });
  }

  deleteSelf(): void {
    this.#run.queue({ op: "delete_self" });
  }

  // Users

  async tellUser(text: string, options: { userId?: string } = {}): Promise<void> {
    this.#run.queue({ op: "tell_user", text, user_id: known(options, ["userId"], "ctx.tellUser()").userId });
  }

  async stream(text: string): Promise<void> {
    const current = scope.getStore();
    if (!(current && "step" in current)) return this.#run.queue({ op: "stream", text });
    // A step that may finish after a cancel must not fail for having nobody to show its pieces to.
    if (!this.#run.isOver) {
      await this.#run.connection.request("stream", { run: current.run, call: current.call, text });
    }
  }

  async askUser<T>(text: string, options: AskOptions<T> & { userId?: string } = {}): Promise<T> {
    const call = { op: "ask_user", user_id: known(options, [...ASKING, "userId"], "ctx.askUser()").userId };
    return (await this.#question(call, text, options, (value) => ({ value }))).value;
  }

  async askAnyone<T>(text: string, userIds: readonly string[], options: AskOptions<T> = {}) {
    known(options, ASKING, "ctx.askAnyone()");
    const first = await this.#question(
      { op: "ask_anyone", user_ids: userIds },
      text,
      options,
      (both) => both,
    );
    return { value: first.value, userId: first.user_id };
  }

  /** An answer may fit the JSON Schema, and yet not the schema itself. The question is then put again. */
  async #question<T>(
    call: Call,
    text: string,
    { expect, timeout, signal, pauseTimeouts }: AskOptions<T>,
    read: (result: Unchecked) => { value: unknown },
  ): Promise<{ value: T; user_id: string }> {
    const schema = expect && jsonSchemaOf(expect);
    for (let asked = text; ; ) {
      const answer = read(
        await this.#run.call(
          { ...call, text: asked, schema, timeout, pause_timeouts: pauseTimeouts },
          { signal },
        ),
      );
      try {
        return { user_id: "", ...answer, value: await validate(expect, answer.value, "the question") };
      } catch (error) {
        if (!(error instanceof InvalidMessage)) throw error;
        asked = `${text}\n\n${error.message}`;
      }
    }
  }

  // Waiting

  async flush(): Promise<void> {
    await this.#run.call({ op: "flush" });
  }

  async agree(): Promise<void> {
    await this.#run.call({ op: "agree" });
  }

  async ask<T>(
    to: string,
    type: string,
    payload: unknown = {},
    options: AskOptions<T> & { onAgree?: () => void } = {},
  ): Promise<T> {
    const { expect, timeout, signal, onAgree, pauseTimeouts } = known(
      options,
      [...ASKING, "onAgree"],
      "ctx.ask()",
    );
    const call = {
      op: "ask",
      to,
      type,
      payload,
      timeout,
      on_agree: onAgree && true,
      pause_timeouts: pauseTimeouts,
    };
    return validate(expect, await this.#run.call(call, { signal, onAgree }), `the answer to ${type}`);
  }

  async gather<T>(
    to: readonly string[],
    type: string,
    payload: unknown = {},
    options: AskOptions<T> & { quorum?: number } = {},
  ): Promise<Gathered<T>> {
    const { expect, timeout, signal, quorum } = known(
      options,
      ["expect", "timeout", "signal", "quorum"],
      "ctx.gather()",
    );
    const found = await this.#run.call({ op: "gather", to, type, payload, timeout, quorum }, { signal });
    const gathered: Gathered<T> = { replies: new Map(), errors: new Map(), missing: found.missing };
    for (const [target, error] of Object.entries<WireError>(found.errors)) {
      gathered.errors.set(target, rebuild(error, []));
    }
    for (const [target, answer] of Object.entries(found.replies)) {
      await validate(expect, answer, `the answer to ${type}`).then(
        (value) => gathered.replies.set(target, value),
        (error: GuildError) => gathered.errors.set(target, error),
      );
    }
    return gathered;
  }

  async step<T>(name: string, run: (step: Step) => T | Promise<T>, options: StepOptions = {}): Promise<T> {
    if (typeof run !== "function") {
      throw new DefinitionError(
        `The step "${name}" needs a function, not its result: ctx.step(name, () => …).`,
      );
    }
    const { retry, timeout, limit, signal } = known(
      options,
      ["retry", "timeout", "limit", "signal"],
      "ctx.step()",
    );
    const { on, maxDelay, ...policy } = known(
      retry ?? { attempts: 1 },
      ["attempts", "delay", "maxDelay", "on"],
      "retry",
    );
    const [limitName, limitKey] = [limit].flat();
    return this.#run.call(
      {
        op: "step",
        name,
        timeout,
        limit: limitName,
        limit_key: limitKey,
        retry: retry && { ...policy, max_delay: maxDelay },
      },
      { signal, step: { name, run, isTransient: on, idempotencyKey: () => this.idempotencyKey(name) } },
    );
  }

  async compensate(to: string, type: string, payload: unknown = {}): Promise<void> {
    await this.#run.call({ op: "compensate", to, type, payload });
  }

  async sleep(duration: Duration, options: WaitOptions = {}): Promise<void> {
    await this.#run.call({ op: "sleep", duration }, known(options, ["signal"], "ctx.sleep()"));
  }

  async sleepUntil(when: Date, options: WaitOptions = {}): Promise<void> {
    await this.#run.call(
      { op: "sleep_until", at: timeOf(when) },
      known(options, ["signal"], "ctx.sleepUntil()"),
    );
  }

  async waitFor(types: string | readonly string[], options: WaitForOptions = {}): Promise<Unchecked> {
    const { match, timeout, signal } = known(options, ["match", "timeout", "signal"], "ctx.waitFor()");
    const taken = await this.#run.call({ op: "wait_for", types: [types].flat(), match, timeout }, { signal });
    const payload = await validate(this.#run.agent.messages.get(taken.type), taken.payload, taken.type);
    return typeof types === "string" ? payload : { type: taken.type, payload };
  }
}

function timeOf(when: Date): number {
  if (when instanceof Date && !Number.isNaN(when.getTime())) return when.getTime();
  throw new InvalidValue(`${when} is not a valid Date.`);
}
