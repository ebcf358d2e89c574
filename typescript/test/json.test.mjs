import assert from "node:assert/strict";
import { test } from "node:test";
import { InvalidMessage } from "guild-agents";
import { parse, stringify } from "../dist/json.js";

test("a value that is written comes back as it was", () => {
  const numbers = [0, -0, 0.1, 1e-7, 2 ** 53 - 1, 2 ** 53, -(2 ** 60), 1e21, 0.12345678901234568];
  const texts = ["", 'a "quote", \\ and\nline', "😀\u2028", "\\ud800", "[12345678901234567890]"];
  const own = JSON.parse('{"__proto__": {"admin": true}}');
  for (const value of [...numbers, ...texts, 2n ** 53n + 1n, -(10n ** 30n), null, true, [], {}, own]) {
    assert.deepEqual(parse(stringify(value, "value")), value);
    const beside = { value, list: [value, 2n ** 64n] };
    assert.deepEqual(parse(stringify(beside, "value")), beside);
  }
});

test("a property that is undefined is left out", () => {
  assert.equal(stringify({ a: undefined, b: 1, c: undefined }, "value"), '{"b":1}');
});

test("a value that would change is refused, by its path", () => {
  const circle = {};
  circle.again = circle;
  for (const [value, problem] of [
    [new Date(), /an instance of Date.*toISOString/],
    [new Uint8Array(1), /base64/],
    [new Map(), /an instance of Map/],
    [new (class Order {})(), /an instance of Order/],
    [Promise.resolve(), /Await it/],
    [Number.NaN, /is NaN/],
    [undefined, /is undefined/],
    [new Array(1), /is undefined/],
    [5n, /come back as a number/],
    [() => 0, /is a function/],
    ["\ud800", /lone surrogate/],
    [{ "\ud800": 1 }, /lone surrogate/],
    [circle, /contains itself/],
  ]) {
    const write = () => stringify({ items: [0, value] }, "state");
    assert.throws(write, InvalidMessage);
    assert.throws(write, /: state\.items\.1\b/);
    assert.throws(write, problem);
  }
});

test("a long text beside a large integer is read", () => {
  const value = { text: '"\n'.repeat(2_000_000), id: 2n ** 64n };
  assert.ok(parse(stringify(value, "value")).text === value.text);
});
