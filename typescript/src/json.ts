/**
 * JSON in which no value changes in silence. `JSON.parse` rounds large integers, and `JSON.stringify` turns
 * `NaN` into `null`, a `Map` into `{}` and a `Date` into text.
 *
 * Node 20 lets neither a reviver see a number's digits nor a replacer choose them. So the rare numbers that need
 * it pass through as text, behind a mark that nobody could have guessed.
 */

import { InvalidMessage } from "./errors.js";

const DEEPEST = 190;
const LONG_INTEGER = /(?:^|[:,[])\s*-?\d{16,}(?![\d.eE])/;
const TOKENS = /\\.|"|-?\d[\d.eE+-]*/g;

/** An integer that a `number` cannot hold becomes a `bigint`. */
export function parse(text: string): unknown {
  if (!LONG_INTEGER.test(text)) return JSON.parse(text);
  const mark = newMark();
  let inText = false;
  const marked = text.replace(TOKENS, (token) => {
    if (token === '"') inText = !inText;
    return inText || !/^-?\d+$/.test(token) || Number.isSafeInteger(Number(token))
      ? token
      : `"${mark}${token}"`;
  });
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** Throws `InvalidMessage` for a value that `parse` would not give back. `label` names it in the error. */
export function stringify(value: unknown, label: string): string {
  try {
    if (!inspect(value, 0)) return JSON.stringify(value);
  } catch (error) {
    if (!(error instanceof Unwritable)) throw error;
    const path = [label, ...error.path.reverse()].join(".").slice(0, 200);
    throw new InvalidMessage(`${path} ${error.problem}`.toWellFormed());
  }
  const mark = newMark();
  const marked = JSON.stringify(value, (_, item) => (rareDigits(item) ? mark + rareDigits(item) : item));
  return marked.replace(new RegExp(`"${mark}([^"]+)"`, "g"), "$1");
}

function newMark(): string {
  return `${crypto.getRandomValues(new Uint32Array(4)).join("x")}x`;
}

/** How to write a number that `JSON.stringify` would refuse or change. */
function rareDigits(value: unknown): string | undefined {
  if (typeof value === "bigint") return String(value);
  if (Object.is(value, -0)) return "-0.0";
  // Written as digits, it would be read as an exact integer, and another one than this.
  return typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER
    ? value.toExponential()
    : undefined;
}

class Unwritable {
  readonly path: (string | number)[] = [];
  constructor(readonly problem: string) {}
}

/** Throws `Unwritable`, or says whether the value holds a rare number. */
function inspect(value: unknown, depth: number): boolean {
  switch (typeof value) {
    case "string":
      if (value.isWellFormed()) return false;
      throw new Unwritable("holds a lone surrogate, which is not valid Unicode. Use toWellFormed().");
    case "number":
      if (Number.isFinite(value)) return rareDigits(value) !== undefined;
      throw new Unwritable(`is ${value}, which JSON cannot hold. Use null.`);
    case "bigint":
      if (!Number.isSafeInteger(Number(value))) return true;
      throw new Unwritable(
        "is a bigint so small that it would come back as a number. Use Number(), or text.",
      );
    case "boolean":
      return false;
    case "object":
      return value !== null && inspectMembers(value, depth + 1);
    case "undefined":
      throw new Unwritable("is undefined, which JSON cannot hold here. Use null.");
    default:
      throw new Unwritable(`is a ${typeof value}, which JSON cannot hold. Leave it out.`);
  }
}

function inspectMembers(value: object, depth: number): boolean {
  if (depth > DEEPEST) throw new Unwritable(`is nested over ${DEEPEST} deep, or contains itself.`);
  const prototype = Object.getPrototypeOf(value);
  if (prototype !== Object.prototype && prototype !== Array.prototype && prototype !== null)
    throw notPlain(value);
  let rare = false;
  let key: string | number = 0;
  try {
    if (Array.isArray(value)) {
      for (; key < value.length; key++) rare = inspect(value[key], depth) || rare;
      return rare;
    }
    for (key in value) {
      const item = (value as Record<string, unknown>)[key];
      inspect(key, depth);
      rare = (item !== undefined && inspect(item, depth)) || rare;
    }
    return rare;
  } catch (error) {
    if (error instanceof Unwritable) error.path.push(key);
    throw error;
  }
}

function notPlain(value: object): Unwritable {
  let remedy = "Use a plain object or an array.";
  if (value instanceof Date) remedy = "Use toISOString().";
  if (value instanceof ArrayBuffer || ArrayBuffer.isView(value)) remedy = "Encode it as base64.";
  if (value instanceof Promise) remedy = "Await it.";
  return new Unwritable(
    `is an instance of ${value.constructor?.name}, and would not come back as one. ${remedy}`,
  );
}
