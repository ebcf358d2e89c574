/** Requests to the gateway, and its problems as errors. */

import * as errors from "../errors.js";
import { parse, stringify } from "../json.js";
import { inCamelCase } from "./types.js";

export interface ClientOptions {
  /** The gateway's address. In a browser it may be relative. */
  url: string | URL;
  /** A user's or a service's token. A function is called for each request, so it can renew the token. */
  token?: string | (() => string | Promise<string>);
  fetch?: typeof fetch;
}

export interface CallOptions {
  /** Stops the wait. What the guild has accepted goes on. */
  signal?: AbortSignal;
}

export interface Request extends CallOptions {
  query?: Record<string, string | number | undefined>;
  body?: unknown;
  idempotencyKey?: string;
}

type ErrorClass = new (message: string) => errors.GuildError;

const BY_CODE: Record<string, ErrorClass> = {
  agent_failed: errors.RemoteError,
  busy: errors.Busy,
  cancelled: errors.Cancelled,
  cursor_expired: errors.CursorExpired,
  overloaded: errors.Overloaded,
  question_closed: errors.QuestionClosed,
  refused: errors.Refused,
  superseded: errors.Superseded,
  timeout: errors.AskTimeout,
  too_large: errors.LimitExceeded,
  too_many_threads: errors.LimitExceeded,
};

const BY_STATUS: Record<number, ErrorClass> = {
  401: errors.Unauthorized,
  403: errors.Unauthorized,
  404: errors.NotFound,
  422: errors.InvalidValue,
  429: errors.Overloaded,
};

export class Http {
  readonly #options: ClientOptions;

  constructor(options: ClientOptions) {
    this.#options = options;
  }

  /** The body of the response, with Guild's own names in camel case. */
  async call<T>(method: string, path: string, request: Request = {}): Promise<T> {
    return inCamelCase(await this.data(method, path, request));
  }

  async data(method: string, path: string, request: Request): Promise<unknown> {
    const response = await this.open(method, path, request);
    const text = await response.text().catch((cause) => unreachable(cause, request.signal));
    return text ? parse(text) : undefined;
  }

  /** Throws unless the status is one of success. */
  async open(
    method: string,
    path: string,
    { query = {}, body, idempotencyKey, signal }: Request,
  ): Promise<Response> {
    const { url, token, fetch = globalThis.fetch } = this.#options;
    const headers = new Headers();
    if (token) headers.set("Authorization", `Bearer ${typeof token === "function" ? await token() : token}`);
    if (idempotencyKey !== undefined) headers.set("Idempotency-Key", idempotencyKey);
    if (body !== undefined) headers.set("Content-Type", "application/json");
    const search = Object.entries(query).flatMap(([name, value]) =>
      value === undefined ? [] : `${name}=${encodeURIComponent(value)}`,
    );
    const base = new URL(url, globalThis.location?.href).href.replace(/\/$/, "");
    const init = { method, headers, signal, body: body === undefined ? null : stringify(body, "body") };
    const response = await fetch(`${base}/v1/${path}?${search.join("&")}`, init).catch((cause) =>
      unreachable(cause, signal),
    );
    if (response.ok) return response;
    // A proxy in front of the gateway answers in a form of its own.
    const problem = await response.json().catch(() => ({}));
    const detail = `The gateway's address answered with status ${response.status}.`;
    throw errorFor({ code: "", detail, ...inCamelCase<object>(problem), status: response.status });
  }
}

export function errorFor(problem: errors.Problem): errors.GuildError {
  const fallback = problem.status >= 500 ? errors.Unavailable : errors.GuildError;
  const error = new (BY_CODE[problem.code] ?? BY_STATUS[problem.status] ?? fallback)(problem.detail);
  if (error instanceof errors.RemoteError) error.errorType = problem.errorType ?? "";
  error.problem = problem;
  return error;
}

export function unreachable(cause: unknown, signal: AbortSignal | undefined): never {
  signal?.throwIfAborted();
  const message =
    "The gateway cannot be reached. A message may have arrived; repeat it with an idempotencyKey.";
  throw new errors.Unavailable(message, { cause });
}
