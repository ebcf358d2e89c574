/**
 * JSON in which no value changes in silence. `JSON.parse` rounds large integers, and `JSON.stringify` turns
 * `NaN` into `null`, a `Map` into `{}` and a `Date` into text.
 */

import { InvalidMessage } from "./errors.js";

const DEEPEST = 190;
const LONG_INTEGER = /(?:^|[:,[])\s*-?\d{16,}(?![\d.eE])/;
const TOKENS = /\\.|"|-?\d[\d.eE+-]*/g;
const LONE_SURROGATES = /\p{Surrogate}/gu;

/** An integer that a `number` cannot hold becomes a `bigint`. */
export function parse(text: string): unknown {
  if (!LONG_INTEGER.test(text)) return JSON.parse(text);
  // Node 20 does not show a reviver the digits, so they pass through as text that nobody could have guessed.
  const mark = `${Math.random()}${Math.random()}:`;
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
    return write(value, 0);
  } catch (error) {
    if (!(error instanceof Unwritable)) throw error;
    const path = [label, ...error.path.reverse()].join(".").slice(0, 200);
    throw new InvalidMessage(wellFormed(`${path} ${error.problem}`));
  }
}

export function wellFormed(text: string): string {
  return text.replace(LONE_SURROGATES, "\ufffd");
}

class Unwritable {
  readonly path: (string | number)[] = [];
  constructor(readonly problem: string) {}
}

function write(value: unknown, depth: number): string {
  switch (typeof value) {
    case "string":
      return writeString(value);
    case "number":
      return writeNumber(value);
    case "boolean":
      return String(value);
    case "bigint":
      if (!Number.isSafeInteger(Number(value))) return String(value);
      throw new Unwritable(
        "is a bigint so small that it would come back as a number. Use Number(), or text.",
      );
    case "object":
      return value === null ? "null" : writeObject(value, depth + 1);
    case "undefined":
      throw new Unwritable("is undefined, which JSON cannot hold here. Use null.");
    default:
      throw new Unwritable(`is a ${typeof value}, which JSON cannot hold. Leave it out.`);
  }
}

function writeString(text: string): string {
  const written = JSON.stringify(text);
  if (written.includes("\\ud") && wellFormed(text) !== text) {
    throw new Unwritable("holds a lone surrogate, which is not valid Unicode. Use toWellFormed().");
  }
  return written;
}

function writeNumber(value: number): string {
  if (!Number.isFinite(value)) throw new Unwritable(`is ${value}, which JSON cannot hold. Use null.`);
  if (Object.is(value, -0)) return "-0.0";
  // Written as digits, it would be read as an exact integer, and another one than this.
  return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
}

function writeObject(value: object, depth: number): string {
  if (depth > DEEPEST) throw new Unwritable(`is nested over ${DEEPEST} deep, or contains itself.`);
  const isList = Array.isArray(value);
  const prototype = Object.getPrototypeOf(value);
  if (!isList && prototype !== Object.prototype && prototype !== null) throw notPlain(value);
  let [text, key]: [string, string | number] = ["", 0];
  try {
    if (isList) {
      for (key = 0; key < value.length; key++) text += (key ? "," : "") + write(value[key], depth);
      return `[${text}]`;
    }
    for (key of Object.keys(value)) {
      const item = (value as Record<string, unknown>)[key];
      if (item !== undefined) text += `${text && ","}${writeString(key)}:${write(item, depth)}`;
    }
    return `{${text}}`;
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
