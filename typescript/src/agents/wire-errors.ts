/** Errors as the protocol carries them. A handler gets a step's error from here on the first run too. */

import * as errors from "../errors.js";
import { stringify } from "../json.js";

export type ErrorClass = abstract new (...args: never[]) => Error;

export interface WireError {
  type: string;
  message: string;
  stack?: string;
  error_type?: string;
  fields?: Record<string, unknown>;
  cause?: WireError;
}

const BUILT_IN = [Error, TypeError, RangeError, SyntaxError, ReferenceError, URIError];
const CLASSES = new Map<string, ErrorClass>([
  ...BUILT_IN.map((each) => [each.name, each] as const),
  ...Object.entries(errors),
  ["NoRoute", errors.NotFound],
]);

export function describe(thrown: unknown): WireError {
  if (!(thrown instanceof Error)) return { type: "Error", message: textOf(thrown) };
  // A subclass that sets no name of its own inherits one.
  const inherits = CLASSES.has(thrown.name) && thrown.constructor.name;
  const type = textOf(inherits || thrown.name);
  return { type, message: textOf(thrown.message), stack: textOf(thrown.stack ?? "") };
}

/** With its causes, and with the fields that are plain data, such as `code` or `status`. */
export function record(thrown: unknown, depth = 5): WireError {
  const described = describe(thrown);
  if (!(thrown instanceof Error)) return described;
  const fields = Object.entries(thrown).filter(([name, value]) => {
    if (name === "cause" || name === "name" || value === undefined) return false;
    try {
      return stringify({ [name]: value }, described.type);
    } catch (problem) {
      console.warn(`A step's error is recorded without one field. ${describe(problem).message}`);
      return false;
    }
  });
  const cause = depth && thrown.cause !== undefined ? record(thrown.cause, depth - 1) : undefined;
  return { ...described, fields: Object.fromEntries(fields), cause };
}

/** No constructor of the user's is called, since it may want other arguments or do anything at all. */
export function rebuild(wire: WireError, own: readonly ErrorClass[]): Error {
  const error = new Error(wire.message, wire.cause && { cause: rebuild(wire.cause, own) });
  const found = own.find((each) => each.name === wire.type) ?? CLASSES.get(wire.type);
  if (found) Object.setPrototypeOf(error, found.prototype);
  const stack = wire.stack ?? `${wire.type}: ${wire.message}`;
  Object.defineProperty(error, "stack", { value: stack });
  const errorType = wire.error_type === undefined ? {} : { errorType: wire.error_type };
  return Object.defineProperties(
    error,
    Object.getOwnPropertyDescriptors({ name: wire.type, ...errorType, ...wire.fields }),
  );
}

/** The error, and all that led to it. */
export function withCauses(error: unknown, found = new Set<unknown>()): Set<unknown> {
  if (error instanceof Error && !found.has(error)) {
    found.add(error);
    for (const cause of [error.cause, ...(error instanceof AggregateError ? error.errors : [])]) {
      withCauses(cause, found);
    }
  }
  return found;
}

function textOf(value: unknown): string {
  try {
    return String(value).slice(0, 8000).toWellFormed();
  } catch {
    return "(a value that cannot be shown as text)";
  }
}
