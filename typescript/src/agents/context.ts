import type { Duration } from "../duration.js";
import type { GuildError } from "../errors.js";
import type { InputOf, OutputOf, Schema, Unchecked } from "../schema.js";

/** An agent's schemas, by type of message. */
export type Messages = Record<string, Schema<unknown, unknown>>;

/** What a message of this type is sent as. */
export type Sent<M, Type> = Type extends keyof M ? InputOf<M[Type]> : unknown;
/** What a message of this type arrives as. */
export type Received<M, Type> = Type extends keyof M ? OutputOf<M[Type]> : Unchecked;

/** A user's turn, as an `rpc` handler for `ChatRequest` gets it. Answer with text. */
export interface ChatRequest {
  user_id: string;
  thread_id: string | null;
  text: string;
  content: {
    type: "text" | "image" | "file";
    text?: string;
    url?: string;
    name?: string;
    media_type?: string;
  }[];
  /** Earlier entries only, oldest first. */
  history: { role: "user" | "assistant"; text: string; at: string }[];
}

export interface WaitOptions {
  /** Withdraws the call, which then rejects with the signal's reason. Use it for the losers of a race. */
  signal?: AbortSignal;
}

export interface SendOptions {
  delay?: Duration;
  at?: Date;
  /** Starts a new conversation for the same user. */
  detach?: boolean;
}

export interface RequestOptions extends SendOptions {
  /** The instance that gets the answer, or a `guild.Failure`, as a message. */
  replyTo: string;
  timeout?: Duration;
}

export interface AskOptions<T> extends WaitOptions {
  /** Checks the answer, and gives it its type. */
  expect?: Schema<unknown, T>;
  /** The default is 30 seconds for an agent, and 7 days for a person. */
  timeout?: Duration;
  /** While a person is being asked, the turn and the asks that wait for this one do not time out. */
  pauseTimeouts?: boolean;
}

export interface Gathered<T> {
  replies: Map<string, T>;
  errors: Map<string, GuildError>;
  missing: string[];
}

export interface Step {
  /** Aborted when the step's time is up, or nobody wants it any more. */
  readonly signal: AbortSignal;
  /** For the service that the step calls. The same on every run. */
  readonly idempotencyKey: string;
}

export interface StepOptions extends WaitOptions {
  retry?: {
    /** How many times the step may run in all. */
    attempts: number;
    delay?: Duration;
    maxDelay?: Duration;
    /** Whether an error is worth another attempt. A timeout always is. */
    on?: (error: unknown) => boolean;
  };
  /** For each attempt. */
  timeout?: Duration;
  /** A limit of the guild file. With a key, each key has the limit to itself. */
  limit?: string | readonly [name: string, key: string];
}

export interface WaitForOptions extends WaitOptions {
  /** Fields that the message must have, with these values. */
  match?: Record<string, unknown>;
  /** The default is 30 seconds. */
  timeout?: Duration;
}

/** A request that is to be answered later. It can be kept in the state. */
export type Deferred = Readonly<Record<string, string>>;

/**
 * One run of one handler.
 *
 * Sends are queued, and leave together with the state change when the handler ends. The calls marked as
 * checkpoints act earlier: they commit the state and the sends so far, and are recorded, so that a handler that
 * runs again gets the same results in the same order.
 */
export interface Context<State = undefined, M = Unchecked> {
  state: State;
  /** This instance, as `agent/key`. */
  readonly id: string;
  readonly key: string;
  /** The agent's `properties` in the guild file. */
  readonly props: Readonly<Record<string, Unchecked>>;
  /** The instance that sent the message, unless it came from outside. */
  readonly sender: string | null;
  readonly topic: string | null;
  readonly userId: string | null;
  readonly threadId: string | null;
  readonly messageId: string;
  readonly conversationId: string;
  /** The id of the request, when this message is its outcome at `replyTo`. */
  readonly inReplyTo: string | null;
  /** Who sees what the handler streams. It is `user` if the handler's answer ends a user's turn. */
  readonly audience: "user" | "asker" | null;
  /** 1, plus the times that this message's handler has failed. Crashes do not count. */
  readonly attempt: number;
  /** Aborted when the worker stops this run: on a cancel, a timeout or a handover. It commits nothing more. */
  readonly signal: AbortSignal;

  /** When the message arrived, or the latest wait or step ended. The same on every run. */
  now(): Date;
  /** A new id with each call. The same sequence on every run. */
  uuid(): string;
  /** A key for the step of this name. The same on every run. */
  idempotencyKey(name: string): string;
  /** True, unless this handler had already gone past this point under code that lacked the call. */
  patched(name: string): Promise<boolean>;

  /** Queue a request whose outcome arrives at `replyTo`, and get its id. */
  send<T extends string>(to: string, type: T, payload: Sent<M, T>, options: RequestOptions): Promise<string>;
  /** Queue a message for `agent` or `agent/key`. */
  send<T extends string>(to: string, type: T, payload: Sent<M, T>, options?: SendOptions): Promise<void>;
  /** Queue an event for the subscribers of `topic` or `topic/source`. */
  publish<T extends string>(topic: string, type: T, payload: Sent<M, T>): Promise<void>;
  /** Send or publish by the guild's routes. */
  emit<T extends string>(type: T, payload: Sent<M, T>): Promise<void>;
  /** Hand this message on, or another in its place. The other agent answers. */
  forward<T extends string>(to: string, type?: T, payload?: Sent<M, T>): Promise<void>;
  /** Leave this request open, so that a later handler can `reply` to it. */
  defer(): Promise<Deferred>;
  reply(deferred: Deferred, answer: unknown): Promise<void>;
  /** Queue the cancelling of a conversation. */
  cancel(conversationId: string): Promise<void>;
  /** Remove this instance's state when the handler returns. */
  deleteSelf(): void;

  /** Queue something for a user to read. */
  tellUser(text: string, options?: { userId?: string }): Promise<void>;
  /** Show a piece of the answer now, if anybody is watching. It is the one call that a step may make. */
  stream(text: string): Promise<void>;
  /** Wait for a person's answer. A checkpoint. */
  askUser<T = string>(text: string, options?: AskOptions<T> & { userId?: string }): Promise<T>;
  /** Ask several people at once, and wait for the first answer. A checkpoint. */
  askAnyone<T = string>(
    text: string,
    userIds: readonly string[],
    options?: AskOptions<T>,
  ): Promise<{ value: T; userId: string }>;

  /** Commit the state and release the queued sends now. A checkpoint. */
  flush(): Promise<void>;
  /** Tell the asker that the work is accepted. A checkpoint. */
  agree(): Promise<void>;
  /** Wait for an answer, or `Refused`, `RemoteError`, `AskTimeout`, `Cancelled` or `Deadlock`. A checkpoint. */
  ask<Answer = Unchecked, T extends string = string>(
    to: string,
    type: T,
    payload: Sent<M, T>,
    options?: AskOptions<Answer> & { onAgree?: () => void },
  ): Promise<Answer>;
  /** Ask several instances, until the quorum or the deadline. A checkpoint. */
  gather<Answer = Unchecked, T extends string = string>(
    to: readonly string[],
    type: T,
    payload: Sent<M, T>,
    options?: Omit<AskOptions<Answer>, "pauseTimeouts"> & { quorum?: number },
  ): Promise<Gathered<Answer>>;
  /** Run a function that reaches the outside world, and record its result or its error. A checkpoint. */
  step<T>(name: string, run: (step: Step) => T | Promise<T>, options?: StepOptions): Promise<T>;
  /** Have this message sent if the handler ends without success. A checkpoint. */
  compensate<T extends string>(to: string, type: T, payload: Sent<M, T>): Promise<void>;
  /** Wait, across restarts. A checkpoint. */
  sleep(duration: Duration, options?: WaitOptions): Promise<void>;
  sleepUntil(when: Date, options?: WaitOptions): Promise<void>;
  /** Take the next such message from this instance's inbox, ahead of the queue. A checkpoint. */
  waitFor<T extends string>(type: T, options?: WaitForOptions): Promise<Received<M, T>>;
  waitFor<const T extends string>(
    types: readonly T[],
    options?: WaitForOptions,
  ): Promise<{ [Type in T]: { type: Type; payload: Received<M, Type> } }[T]>;
}
