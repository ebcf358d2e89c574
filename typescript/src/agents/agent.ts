import type { Duration } from "../duration.js";
import { DefinitionError } from "../errors.js";
import { jsonSchemaOf, type OutputOf, type Schema, type Unchecked } from "../schema.js";
import type { Context, Messages } from "./context.js";
import type { ErrorClass } from "./wire-errors.js";

export const PROTOCOL = 1;

type Handle<Message, State, M> = (message: Message, ctx: Context<State, M>) => unknown;

export interface HandlerOptions {
  /** What the directory says of it, and so what a language model is told. */
  description?: string;
  /** Checks its answers, and describes them in the gateway's OpenAPI document. */
  answer?: Schema<unknown, unknown>;
  /** Further attempts after a failure. The default is the guild's for an event, and none for a request. */
  retries?: number;
  /** Running time, without the time spent waiting. */
  timeout?: Duration;
  /** What a request does that arrives while the instance works on another. */
  busy?: "queue" | "reject" | "supersede";
}

export type Handler<Message, State, M> =
  Handle<Message, State, M> | (HandlerOptions & { handle: Handle<Message, State, M> });

/** Handlers by type of message. One whose type has no schema annotates its message itself. */
export type Handlers<State, M> = { [Type in keyof M]?: Handler<OutputOf<M[Type]>, State, M> } & {
  [type: string]: Handler<Unchecked, State, M> | undefined;
};

export type Schedule<State, M> = ({ every: Duration } | { cron: string; tz?: string }) & {
  handle: (ctx: Context<State, M>) => unknown;
};

export interface AgentDefinition<State, M> {
  /** The state of a new instance. A field that a stored state lacks gets its value from here. */
  state?: State;
  /** Schemas from any Standard Schema library. A message that does not fit never reaches its handler. */
  messages?: M;
  /** Answer requests. */
  rpc?: NoInfer<Handlers<State, M>>;
  /** Handle one-way messages. */
  event?: NoInfer<Handlers<State, M>>;
  /** Answer requests from the committed state, even while the instance waits. They cannot change or send. */
  query?: NoInfer<Handlers<State, M>>;
  /** Run on the `default` instance, by name. */
  schedules?: NoInfer<Record<string, Schedule<State, M>>>;
  /** Types of message that are kept for a later `waitFor`. */
  signals?: readonly string[];
  scope?: "user" | "thread" | "shared";
  /** Your own classes of error that steps throw, so that `instanceof` knows them in the handler. */
  errors?: readonly ErrorClass[];
}

export interface BoundHandler {
  /** The type of message that it takes, unless it is a schedule. */
  type?: string;
  answer?: HandlerOptions["answer"];
  handle: Handle<unknown, Unchecked, Unchecked>;
}

/** What `agent` makes, for `serve`. */
export interface Agent {
  readonly declaration: object;
  readonly handlers: ReadonlyMap<string, BoundHandler>;
  readonly messages: ReadonlyMap<string, Messages[string]>;
  readonly errors: readonly ErrorClass[];
}

const KEYS = ["state", "messages", "rpc", "event", "query", "schedules", "signals", "scope", "errors"];
const OPTIONS = ["handle", "description", "answer", "retries", "timeout", "busy"];

/** Define an agent. It has one instance for each key, and each instance handles one message at a time. */
export function agent<
  State extends object | undefined = undefined,
  M extends Messages = Record<never, never>,
>(definition: AgentDefinition<State, M>): Agent {
  const { state, signals, scope, errors = [] } = known(definition, KEYS, "agent()");
  const messages = new Map(Object.entries<Messages[string]>(definition.messages ?? {}));
  const handlers = new Map<string, BoundHandler>();
  const declared: object[] = [];

  function add(name: string, declaration: object, handler: BoundHandler): void {
    handlers.set(name, handler);
    declared.push({ ...declaration, name, type: handler.type });
  }

  for (const kind of ["rpc", "query", "event"] as const) {
    for (const [type, given] of Object.entries(definition[kind] ?? {})) {
      const { handle, answer, ...options } = withHandle(given, OPTIONS, `${kind}.${type}`);
      add(
        handlers.has(type) ? `on_${type}` : type,
        { ...options, kind, answer: answer && jsonSchemaOf(answer) },
        { type, handle, answer },
      );
    }
  }
  for (const [name, given] of Object.entries(definition.schedules ?? {})) {
    const { handle, ...when } = withHandle(given, ["handle", "every", "cron", "tz"], `schedules.${name}`);
    add(name, { ...when, kind: "schedule" }, { handle: (_, ctx) => handle(ctx) });
  }
  for (const [type, schema] of messages) {
    if (!schema?.["~standard"]) throw new DefinitionError(`messages.${type} is not a Standard Schema.`);
  }
  const schemas = Object.fromEntries([...messages].map(([type, schema]) => [type, jsonSchemaOf(schema)]));
  const declaration = { protocol: PROTOCOL, handlers: declared, state, schemas, signals, scope };
  return { declaration, handlers, messages, errors };
}

function withHandle(given: Unchecked, keys: string[], where: string): HandlerOptions & { handle: Unchecked } {
  if (typeof given === "function") return { handle: given };
  if (typeof given?.handle === "function") return known(given, keys, where);
  throw new DefinitionError(`${where} is neither a function nor an object with a handle() method.`);
}

/** Plain JavaScript has no compiler to find a misspelt key. */
export function known<T extends object>(given: T, keys: readonly string[], where: string): T {
  const stray = Object.keys(given).find((key) => !keys.includes(key));
  if (stray === undefined) return given;
  throw new DefinitionError(`${where} has no option "${stray}". It takes ${keys.join(", ")}.`);
}

export class Named {
  constructor(
    readonly type: string,
    readonly value: unknown,
  ) {}
}

/** An answer that is a message of this type. One that arrives at `replyTo` needs it, to find its handler. */
export function named(type: string, payload: unknown): Named {
  return new Named(type, payload);
}
