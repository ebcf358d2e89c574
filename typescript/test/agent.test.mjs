import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { agent, Busy, Refused } from "guild-agents";
import { rebuild, record } from "../dist/agents/wire-errors.js";

test("a mistake in a definition is named", () => {
  assert.throws(() => agent({ events: {} }), /no option "events". It takes .*event,/);
  assert.throws(() => agent({ rpc: { Want: {} } }), /rpc.Want is neither a function/);
  assert.throws(() => agent({ rpc: { Want: { retry: 1, handle() {} } } }), /rpc.Want has no option "retry"/);
  assert.throws(() => agent({ messages: { Want: { type: "object" } } }), /not a Standard Schema/);
});

test("a program that is started by hand says how to start it", () => {
  const program = fileURLToPath(new URL("agents/twin.mjs", import.meta.url));
  const { status, stderr } = spawnSync(process.execPath, [program], { stdio: ["ignore", "pipe", "pipe"] });
  assert.equal(status, 1);
  assert.match(String(stderr), /A worker starts this program/);
});

test("a step's error keeps its class, fields and cause", (t) => {
  class Declined extends Refused {
    status = 402;
    socket = new Map();
  }
  const warn = t.mock.method(console, "warn", () => {});
  const wire = JSON.parse(JSON.stringify(record(new Declined("no", { cause: new TypeError("why") }))));
  const error = rebuild(wire, [Declined]);
  assert.ok(error instanceof Declined && error.cause instanceof TypeError);
  assert.deepEqual(
    [error.name, error.message, error.status, error.socket],
    ["Declined", "no", 402, undefined],
  );
  assert.match(warn.mock.calls[0].arguments[0], /Declined.socket is an instance of Map/);
  assert.ok(rebuild(record(new Busy("later")), []) instanceof Refused);
  assert.equal(rebuild(record("text"), []).message, "text");
});
