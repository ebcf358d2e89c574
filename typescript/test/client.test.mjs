// The client against scripted responses. tests/children/test_client.py runs it against a real gateway.

import assert from "node:assert/strict";
import { test } from "node:test";
import { CursorExpired, GuildClient, Overloaded, Unauthorized, Unavailable } from "guild-agents/client";

const frame = (fields) => `data: ${JSON.stringify(fields)}\n\n`;
const chunk = (cursor) => frame({ kind: "chunk", cursor, text: "é" });
const problem = (status, fields) => () => Response.json({ detail: "why", ...fields }, { status });

/** A stream that comes a byte at a time. After that it ends, breaks or stays silent. */
const stream = (text, ending) => (signal) =>
  new Response(
    ReadableStream.from(
      (async function* () {
        for (const byte of new TextEncoder().encode(text)) yield Uint8Array.of(byte);
        if (ending === "silent" && !signal.aborted)
          await new Promise((resolve) => signal.addEventListener("abort", resolve));
        if (ending) throw new TypeError("terminated");
      })(),
    ),
  );

function scripted(...responses) {
  const requests = [];
  let tokens = 0;
  const fetch = async (url, { headers, signal }) => {
    requests.push([new URL(url).searchParams.get("after"), headers.get("Authorization")]);
    return responses.shift()(signal);
  };
  return [new GuildClient({ url: "http://gateway.test", token: () => `t${++tokens}`, fetch }), requests];
}

test("events go on from their cursor, however a connection ends", async () => {
  const [guild, requests] = scripted(
    stream(`${frame({ kind: "ready", cursor: "1" })}:\n\n`),
    stream(`${chunk("2")}data: {"cursor": "half`, "broken"),
    problem(503, { code: "unavailable" }),
    stream(chunk("3"), "silent"),
    stream(chunk("4") + frame({ kind: "error", status: 401, code: "unauthorized" })),
    problem(410, { code: "cursor_expired" }),
  );
  const seen = [];
  await assert.rejects(async () => {
    for await (const event of guild.events({ silence: "500ms" }))
      seen.push(event.cursor + (event.text ?? ""));
  }, CursorExpired);
  assert.deepEqual(seen, ["1", "2é", "3é", "4é"]);
  const cursors = [null, "1", "2", "2", "3", "4"];
  assert.deepEqual(
    requests,
    cursors.map((cursor, number) => [cursor, `Bearer t${number + 1}`]),
  );
});

test("events end with a refused token, and with an abort", async () => {
  await assert.rejects(scripted(problem(401, {}))[0].events().next(), Unauthorized);
  const stop = new AbortController();
  const events = scripted(stream(chunk("1"), "silent"))[0].events({ signal: stop.signal });
  await events.next();
  const waiting = events.next();
  stop.abort(new RangeError("enough"));
  await assert.rejects(waiting, RangeError);
});

test("a failure that is not the gateway's own is still an error of Guild's", async () => {
  const [guild] = scripted(
    () => new Response("<h1>Bad Gateway</h1>", { status: 502 }),
    () => Promise.reject(new TypeError("fetch failed")),
    problem(429, { code: "rate_limited", retry_after: 3 }),
  );
  await assert.rejects(guild.threads(), (error) => error instanceof Unavailable && /502/.test(error.message));
  await assert.rejects(
    guild.threads(),
    (error) => error instanceof Unavailable && error.cause instanceof TypeError,
  );
  await assert.rejects(
    guild.threads(),
    (error) => error instanceof Overloaded && error.problem.retryAfter === 3,
  );
});
