// The controls for single values. Each maker returns the `input`, and a `parse` for what it holds.

import { element } from "../dom.js";
import { choicesOf, wordsFor } from "./schema.js";

const INPUT_TYPES = { date: "date", time: "time", email: "email", uri: "url", password: "password" };

export function inputFor(schema, value) {
  if (choicesOf(schema)) return choice(choicesOf(schema), value);
  if (schema.format === "date-time") return moment(value);
  const maker = { integer: number, number, decimal: number, string: text }[schema.type] ?? anything;
  return maker(schema, value ?? "");
}

function choice(choices, value) {
  const options = choices.map((each, index) => new Option(wordsFor(each), index, false, each === value));
  return { input: element("select", {}, new Option(""), ...options), parse: (index) => choices[index] };
}

/** The person gives their local time, and the answer is in UTC. */
function moment(value) {
  const input = element("input", { type: "datetime-local", step: "any" });
  const given = new Date(value ?? Number.NaN);
  input.valueAsNumber = given.getTime() - given.getTimezoneOffset() * 60_000;
  return { input, parse: (local) => new Date(local).toISOString() };
}

function number({ type, minimum, maximum }, value) {
  // Beyond these bounds, JavaScript would send another whole number than the one that was typed.
  const bound = type === "integer" ? Number.MAX_SAFE_INTEGER : null;
  const range = { min: minimum ?? (bound ? -bound : ""), max: maximum ?? bound ?? "" };
  const input = element("input", { type: "number", step: bound ? 1 : "any", ...range, value });
  return { input, parse: type === "decimal" ? String : Number };
}

function text({ format }, value) {
  const placeholder = format === "duration" ? "PT1H30M" : "";
  return {
    input: element("input", { type: INPUT_TYPES[format] ?? "text", dir: "auto", placeholder, value }),
    parse: String,
  };
}

/** For a schema that says nothing of the value. What is not JSON is text. */
function anything(_schema, value) {
  const input = element("textarea", { rows: 1, value: typeof value === "string" ? value : JSON.stringify(value) });
  const parse = (typed) => {
    try {
      return JSON.parse(typed);
    } catch {
      return typed;
    }
  };
  return { input, parse };
}
