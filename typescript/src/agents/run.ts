/**
 * One run of one handler: the calls that it has made, and its reports to the worker.
 *
 * The worker gives a run one result at a time, and the next only after the run has reported. A report is made
 * when no promise of the handler can settle any more. So `Promise.all` and `Promise.race` see the same order of
 * results in a replay as the first time.
 */

import { Cancelled, DefinitionError, InvalidMessage, Refused } from "../errors.js";
import { stringify } from "../json.js";
import { type Unchecked, validate } from "../schema.js";
import { type Agent, Named } from "./agent.js";
import type { Connection, Reporter } from "./connection.js";
import type { Context } from "./context.js";
import { type HandlerScope, release, scope } from "./scope.js";
import type { StepFunction } from "./steps.js";
import { describe, rebuild, type WireError, withCauses } from "./wire-errors.js";

export interface Start {
  run: number;
  handler: string;
  key: string;
  payload: unknown;
  state: object | null;
  now: number;
  seed: string;
  attempt: number;
  message_id: string;
  conversation_id: string;
  sender: string | null;
  topic: string | null;
  user_id: string | null;
  thread_id: string | null;
  in_reply_to: string | null;
  audience: "user" | "asker" | null;
}

export interface Resume {
  run: number;
  turn: number;
  call: number;
  now: number;
  value?: unknown;
  error?: WireError;
  agreed?: boolean;
  state?: object;
}

export type Call = { op: string } & Record<string, unknown>;

export interface Extras {
  signal?: AbortSignal;
  onAgree?: () => void;
  step?: StepFunction;
}

interface OpenCall extends Extras {
  resolve(value: unknown): void;
  reject(error: unknown): void;
}

/** The call that each error came from. If the handler fails with it, a retry makes that call afresh. */
export const origins = new WeakMap<object, { run: Run; call: number }>();

export class Run implements HandlerScope, Reporter {
  readonly resources = new Set<number>();
  readonly open = new Map<number, OpenCall>();
  state: Unchecked;
  now: number;
  #reportedState: string;
  #calls: string[] = [];
  #turn = 0;
  #lastCall = 0;
  #failedCall: number | undefined;
  /** How the handler has ended, as members of its last report. */
  #ending: string | undefined;
  #stop: AbortController | undefined;

  constructor(
    readonly agent: Agent,
    readonly start: Start,
    readonly connection: Connection,
    readonly onOver: (run: Run) => void,
  ) {
    this.now = start.now;
    this.state = start.state ?? undefined;
    this.#reportedState = start.state ? stringify(start.state, "state") : "";
  }

  get signal(): AbortSignal {
    this.#stop ??= new AbortController();
    return this.#stop.signal;
  }

  // What the worker says

  async execute(ctx: Context<unknown>): Promise<void> {
    const { handler: name, payload } = this.start;
    const handler = this.agent.handlers.get(name);
    this.connection.reportWhenIdle(this);
    let message: unknown = payload;
    let isValid = false;
    try {
      if (!handler) throw new Error(`The program has lost its handler ${name}. Restart the worker.`);
      const schema = handler.type && this.agent.messages.get(handler.type);
      if (schema) message = await validate(schema, payload, handler.type ?? name);
      isValid = true;
      const answer = answerOf(await handler.handle(message, ctx));
      // A handler that has forwarded or deferred its request returns nothing.
      if (handler.answer && answer.value !== undefined)
        await validate(handler.answer, answer.value, "the answer");
      if (this.#ending !== undefined) return;
      const returned = stringify(answer, "answer");
      this.#reportState();
      this.#end(`"returned":${returned}`);
    } catch (error) {
      if (isValid || !(error instanceof InvalidMessage)) this.#fail(error);
      else this.#end(`"invalid":${JSON.stringify(describe(error).message)}`);
    }
  }

  resume({ turn, call, now, value, error, agreed, state }: Resume): void {
    if (this.#ending !== undefined) return;
    [this.#turn, this.now, this.#failedCall] = [turn, now, error && call];
    this.connection.reportWhenIdle(this);
    if (state) this.#takeOn(state);
    const open = this.open.get(call);
    if (!open) return;
    if (agreed) {
      scope.run(this, async () => open.onAgree?.()).catch((thrown) => this.#fail(thrown));
      return;
    }
    this.open.delete(call);
    if (!error) {
      open.resolve(value);
      return;
    }
    const rebuilt = rebuild(error, this.agent.errors);
    origins.set(rebuilt, { run: this, call });
    open.reject(rebuilt);
  }

  /** The worker is done with this run. A handler that has not ended is unwound. */
  stop(): void {
    this.onOver(this);
    if (this.#ending !== undefined) return;
    this.#ending = "";
    release(this);
    const reason = new Cancelled("The worker has stopped this run of the handler.");
    origins.set(reason, { run: this, call: 0 });
    for (const open of this.open.values()) open.reject(reason);
    this.#stop ??= new AbortController();
    this.#stop.abort(reason);
  }

  // What the handler does

  /** Make a call that has no result, and so needs no word from the worker. */
  queue(call: Call): void {
    const current = scope.getStore();
    if (current && "step" in current) {
      throw new DefinitionError(
        `The step "${current.step}" sends or waits, which a replay would skip. Do that after the step.`,
      );
    }
    this.#add(stringify(call, typeof call.type === "string" ? call.type : call.op));
  }

  /** In a run that is over, the promise never settles. If it failed, a loop that tries again would spin. */
  call(call: Call, extras: Extras = {}): Promise<Unchecked> {
    return new Promise((resolve, reject) => {
      if (this.#ending !== undefined) return;
      const { signal } = extras;
      signal?.throwIfAborted();
      const id = ++this.#lastCall;
      this.#reportState();
      this.queue({ ...call, id });
      const withdraw = () => {
        if (this.open.delete(id)) this.#add(`{"op":"withdraw","call":${id}}`);
        reject(signal?.reason);
      };
      const settling = (settle: (outcome: unknown) => void) => (outcome: unknown) => {
        signal?.removeEventListener("abort", withdraw);
        settle(outcome);
      };
      signal?.addEventListener("abort", withdraw, { once: true });
      this.open.set(id, { ...extras, resolve: settling(resolve), reject: settling(reject) });
    });
  }

  get isOver(): boolean {
    return this.#ending !== undefined;
  }

  #add(call: string): void {
    if (this.#ending !== undefined) return;
    this.#calls.push(call);
    this.connection.reportWhenIdle(this);
  }

  // Reports

  quiet(): void {
    if (this.#ending === undefined && this.open.size) this.connection.reportWhenIdle(this);
  }

  takeReport(): string {
    try {
      // A `waitFor` commits the state again when it takes its message.
      if (this.#ending === undefined && this.open.size) this.#reportState();
    } catch (error) {
      this.#fail(error);
    }
    const calls = this.#calls.join();
    this.#calls = [];
    if (this.#ending && !this.open.size) this.onOver(this);
    const last = this.#ending || `"busy":${!this.open.size || this.resources.size > 0}`;
    return `{"run":${this.start.run},"turn":${this.#turn},"calls":[${calls}],${last}}`;
  }

  #reportState(): void {
    if (!this.start.state) {
      if (this.state === undefined) return;
      throw new DefinitionError(
        "The handler sets ctx.state, which would never be saved. Give the agent a state.",
      );
    }
    const state = stringify(this.state, "state");
    if (state !== this.#reportedState) this.#add(`{"op":"set_state","state":${state}}`);
    this.#reportedState = state;
  }

  /** The handler may hold a reference to the state's object, so that object stays. */
  #takeOn(state: object): void {
    for (const field of Object.keys(this.state)) delete this.state[field];
    Object.defineProperties(this.state, Object.getOwnPropertyDescriptors(state));
    this.#reportedState = stringify(state, "state");
  }

  #fail(error: unknown): void {
    const causes = new Set([this.#failedCall ?? []].flat());
    for (const each of withCauses(error)) {
      const origin = origins.get(each as object);
      if (origin?.run === this) causes.add(origin.call);
    }
    const failed = { ...describe(error), ...(error instanceof Refused && { type: "Refused" }) };
    this.#end(`"failed":${JSON.stringify(failed)},"causes":[${[...causes]}]`);
  }

  #end(ending: string): void {
    release(this);
    if (this.#ending !== undefined) return;
    this.#ending = ending;
    this.connection.reportWhenIdle(this);
  }
}

export function answerOf(answer: unknown): { type?: string; value: unknown } {
  return answer instanceof Named ? { type: answer.type, value: answer.value } : { value: answer };
}
