// Builds a form from a JSON Schema. A field has a `node` and a `read()`.
// One that is left empty reads as undefined, which JSON leaves out, so the model's default applies.

import { element } from "../dom.js";
import { inputFor } from "./inputs.js";
import { choicesOf, kindInWords, labelFor, resembles, simplify, wordsFor } from "./schema.js";

/** `value` fills the field in. `root` is the schema that holds the definitions. */
export function field(label, given, { root, value, required = true }) {
  const schema = simplify(given, root);
  const options = { root, value: value === undefined ? schema.default : value, required: required && !schema.nullable };
  const maker = makerFor(schema);
  // What may be left out is built on demand, which also ends a model that contains itself.
  const onDemand = maker !== single && (schema.nullable || (!required && maker !== list && maker !== pairs));
  const { node, read } = onDemand ? optional(label, schema, options, maker) : maker(label, schema, options);
  if (schema.description && label) node.append(element("small", {}, schema.description));
  const empty = schema.nullable && (required || schema.default != null) ? null : undefined;
  return { node, read: () => read() ?? empty };
}

function makerFor(schema) {
  if (schema.options) return union;
  if (schema.type === "array") return schema.prefixItems ? tuple : list;
  if (schema.type === "object") return schema.properties ? model : pairs;
  return single;
}

function group(label, ...children) {
  const legend = label ? element("legend", {}, label) : "";
  return element("fieldset", { className: label ? "group" : "" }, legend, ...children);
}

function checkbox(label, checked) {
  const input = element("input", { type: "checkbox", checked });
  return { input, node: element("label", { className: "check" }, input, label) };
}

function single(label, schema, { value, required }) {
  const { input, parse } = inputFor(schema, value);
  input.required = required;
  const name = element("span", { className: required ? "" : "optional" }, label || "Your answer");
  return { node: element("label", {}, name, input), read: () => (input.value === "" ? undefined : parse(input.value)) };
}

function optional(label, schema, options, maker) {
  const { input, node: toggle } = checkbox(`Fill in ${label || "an answer"}`, options.value != null);
  const node = element("div", { className: "stack" }, toggle);
  let inner;
  input.onchange = () => {
    if (input.checked) inner ??= maker(label, schema, { ...options, required: true });
    if (input.checked) toggle.after(inner.node);
    else inner?.node.remove();
  };
  input.onchange();
  return { node, read: () => (input.checked ? inner.read() : undefined) };
}

function model(label, { properties, required = [] }, { root, value }) {
  const fields = Object.entries(properties).map(([name, each]) => {
    if ("const" in each) return { name, node: "", read: () => each.const };
    return {
      name,
      ...field(labelFor(name, each), each, { root, value: value?.[name], required: required.includes(name) }),
    };
  });
  return {
    node: group(label, ...fields.map(({ node }) => node)),
    read: () => Object.fromEntries(fields.map(({ name, read }) => [name, read()])),
  };
}

function tuple(label, { prefixItems }, { root, value }) {
  const fields = prefixItems.map((each, index) => field(`Part ${index + 1}`, each, { root, value: value?.[index] }));
  return { node: group(label, ...fields.map(({ node }) => node)), read: () => fields.map(({ read }) => read()) };
}

function union(label, { options: kinds }, { root, value }) {
  const chosen =
    value == null
      ? 0
      : Math.max(
          kinds.findIndex((kind) => resembles(value, kind)),
          0,
        );
  const names = kinds.map((kind) => kind.typeName ?? choicesOf(kind)?.map(wordsFor).join(" or ") ?? kindInWords(kind));
  const picker = element(
    "select",
    { ariaLabel: `Kind of ${label || "answer"}` },
    ...names.map((name) => new Option(name)),
  );
  let inner = field("", kinds[chosen], { root, value: value ?? undefined });
  picker.selectedIndex = chosen;
  picker.onchange = () => {
    const { node } = inner;
    inner = field("", kinds[picker.selectedIndex], { root });
    node.replaceWith(inner.node);
  };
  return { node: group(label, picker, inner.node), read: () => inner.read() };
}

function list(label, schema, { root, value, required }) {
  const { items = {}, minItems = 0, maxItems = Infinity } = schema;
  const choices = items.type !== "boolean" && choicesOf(simplify(items, root));
  const start = value ?? Array.from({ length: required ? minItems : 0 });
  const { node, read } = choices
    ? several(label, choices, value ?? [])
    : rows(label, start, maxItems, (each) => field(label || "Item", items, { root, value: each }));
  return { node, read: () => (read().length || required || "default" in schema ? read() : undefined) };
}

function pairs(label, schema, { root, value, required }) {
  const values = typeof schema.additionalProperties === "object" ? schema.additionalProperties : {};
  const pair = { type: "object", properties: { name: { type: "string" }, value: values }, required: ["name", "value"] };
  const start = Object.entries(value ?? {}).map(([name, each]) => ({ name, value: each }));
  const { node, read } = rows(label, start, Infinity, (each) => field("", pair, { root, value: each }));
  const collect = () => Object.fromEntries(read().map((each) => [each.name, each.value]));
  return { node, read: () => (read().length || required || "default" in schema ? collect() : undefined) };
}

function several(label, choices, chosen) {
  const boxes = choices.map((choice) => checkbox(wordsFor(choice), chosen.includes(choice)));
  return {
    node: group(label, ...boxes.map(({ node }) => node)),
    read: () => choices.filter((_, index) => boxes[index].input.checked),
  };
}

/** Rows that the person adds and removes. `make(value)` gives the field of one. */
function rows(label, values, most, make) {
  const fields = new Set();
  const add = element(
    "button",
    { type: "button", className: "add", ariaLabel: `Add to ${label || "the list"}` },
    "Add",
  );
  const node = group(label, add);
  const append = (value) => {
    const made = make(value);
    const remove = element("button", { type: "button", className: "quiet" }, "Remove");
    const row = element("div", { className: "row" }, made.node, remove);
    remove.onclick = () => {
      fields.delete(made);
      row.remove();
      add.hidden = false;
      add.focus();
    };
    add.before(row);
    add.hidden = fields.add(made).size >= most;
    return row;
  };
  for (const value of values) append(value);
  add.onclick = () => append().querySelector("input, select, textarea, button").focus();
  return { node, read: () => [...fields].map(({ read }) => read()) };
}
