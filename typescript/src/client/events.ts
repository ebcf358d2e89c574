/** Follows a user's events. `EventSource` cannot send a token, and Node 20 has none, so this reads the stream. */

import { type Duration, milliseconds } from "../duration.js";
import { Overloaded, type Problem, Unavailable } from "../errors.js";
import { parse } from "../json.js";
import { type CallOptions, errorFor, type Http, unreachable } from "./http.js";
import { inCamelCase, type UserEvent } from "./types.js";

export interface EventOptions extends CallOptions {
  /** A cursor to go on from, or `"0"` for the oldest event that is kept. The default is now. */
  after?: string;
  /** How long the stream may be silent before it is opened again. It must exceed the gateway's keep-alive. */
  silence?: Duration;
}

type Frame = UserEvent | ({ kind: "error" } & Problem);

const [SHORTEST_PAUSE, LONGEST_PAUSE] = [200, 10_000];

export async function* follow(
  http: Http,
  thread: string | undefined,
  { after, signal, silence = "60s" }: EventOptions,
): AsyncGenerator<UserEvent, void> {
  for (let pause = SHORTEST_PAUSE; ; pause = Math.min(2 * pause, LONGEST_PAUSE)) {
    let wanted = 0;
    try {
      for await (const frame of frames(http, { thread, after }, milliseconds(silence), signal)) {
        if (frame.kind === "error" && frame.status === 401) break; // The token has expired. There may be a new one.
        if (frame.kind === "error") throw errorFor(frame);
        [after, pause] = [frame.cursor, SHORTEST_PAUSE];
        yield frame;
      }
    } catch (error) {
      if (!(error instanceof Unavailable || error instanceof Overloaded)) throw error;
      wanted = 1000 * (error.problem?.retryAfter ?? 0);
    }
    await sleep(Math.max(wanted, pause * (0.5 + Math.random() / 2)), signal);
  }
}

/** The frames of one connection. The gateway writes each as one `data` line. */
async function* frames(
  http: Http,
  query: Record<string, string | undefined>,
  silence: number,
  signal: AbortSignal | undefined,
): AsyncGenerator<Frame, void> {
  signal?.throwIfAborted();
  const connection = new AbortController();
  const abort = () => connection.abort(signal?.reason);
  const inTime = <T>(waiting: Promise<T>) => {
    const timer = setTimeout(() => connection.abort(new Unavailable("The stream has gone silent.")), silence);
    return waiting.finally(() => clearTimeout(timer));
  };
  signal?.addEventListener("abort", abort);
  try {
    const { body } = await inTime(http.open("GET", "events", { query, signal: connection.signal }));
    const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
    for (let unread = ""; reader; ) {
      const { value } = await inTime(reader.read()).catch((cause) => unreachable(cause, signal));
      if (value === undefined) return;
      const lines = value.split("\n");
      lines[0] = unread + lines[0];
      unread = lines.pop() ?? "";
      for (const line of lines) if (line.startsWith("data:")) yield inCamelCase(parse(line.slice(5)));
    }
  } finally {
    signal?.removeEventListener("abort", abort);
    connection.abort();
  }
}

function sleep(pause: number, signal: AbortSignal | undefined): Promise<void> {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, signal?.aborted ? 0 : pause);
    signal?.addEventListener("abort", wake);
  });
}
