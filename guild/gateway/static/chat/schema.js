// Reads the JSON Schemas that Pydantic writes.

/**
 * Follows references, and takes `null` out of a union, which leaves the mark `nullable`. What is still a union
 * has `options`. `title` and `description` are the field's own, since a model's are written for programmers.
 */
export function simplify(schema, root) {
  const { $ref, anyOf, oneOf, ...own } = schema;
  if ($ref) {
    const { title, description, ...named } = root.$defs?.[$ref.split("/").pop()] ?? {};
    return { ...simplify(named, root), typeName: title, ...own };
  }
  const all = anyOf ?? oneOf;
  if (!all) return own;
  const options = all.filter((each) => each.type !== "null").map((each) => simplify(each, root));
  const nullable = options.length < all.length;
  if (options.length === 1) return { ...options[0], ...own, nullable };
  // A decimal may be sent as a number or as its digits. Only the digits are exact.
  if (options.map((each) => each.type).join() === "number,string") {
    return { ...options[0], ...own, type: "decimal", nullable };
  }
  if (options.every(choicesOf)) return { ...own, enum: options.flatMap(choicesOf), nullable };
  return { ...own, options, nullable };
}

/** All the values that fit, if the schema lists them. */
export function choicesOf(schema) {
  if ("const" in schema) return [schema.const];
  return schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
}

/** Whether a value has the look of this option of a union. The gateway does the real check. */
export function resembles(value, schema) {
  if (choicesOf(schema)) return choicesOf(schema).includes(value);
  if (Array.isArray(value)) return schema.type === "array";
  if (typeof value === "number")
    return ["number", "decimal", Number.isInteger(value) && "integer"].includes(schema.type);
  if (typeof value !== "object" || !schema.properties) return schema.type === typeof value;
  return Object.entries(value).every(([name, each]) => {
    const field = schema.properties[name];
    return field && (!("const" in field) || field.const === each);
  });
}

export function wordsFor(value) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  return value === null ? "None" : String(value);
}

export function kindInWords({ format, type = "anything" }) {
  return labelFor(format ?? { integer: "whole number", string: "text", array: "list", object: "table" }[type] ?? type);
}

export function labelFor(name, schema = {}) {
  return schema.title ?? name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());
}
