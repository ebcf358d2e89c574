/** The parts of Standard Schema (standardschema.dev) that Guild uses. Zod, Valibot and ArkType all have it. */

import { InvalidMessage } from "./errors.js";

export type JsonSchema = Record<string, unknown>;

// biome-ignore lint/suspicious/noExplicitAny: as with `JSON.parse`, the caller says what unchecked data is
export type Unchecked = any;

interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

type Result<T> = { readonly value: T; readonly issues?: undefined } | { readonly issues: readonly Issue[] };

export interface Schema<Input = unknown, Output = Input> {
  readonly "~standard": {
    readonly validate: (value: unknown) => Result<Output> | Promise<Result<Output>>;
    readonly types?: { readonly input: Input; readonly output: Output } | undefined;
    readonly jsonSchema?: { readonly input: (options: { target: "draft-2020-12" }) => JsonSchema };
  };
}

export type InputOf<S> = S extends Schema<infer Input, unknown> ? Input : never;
export type OutputOf<S> = S extends Schema<unknown, infer Output> ? Output : never;

/** The schema's output for this value. Without a schema, that is the value itself. */
export async function validate<T>(
  schema: Schema<unknown, T> | undefined,
  value: unknown,
  label: string,
): Promise<T> {
  if (!schema) return value as T;
  const result = await schema["~standard"].validate(value);
  if (!result.issues) return result.value;
  const problems = result.issues.slice(0, 5).map(({ path = [], message }) => {
    const field = path.map((part) => String(typeof part === "object" ? part.key : part)).join(".");
    return field ? `${field}: ${message}` : message;
  });
  throw new InvalidMessage(`The data does not fit ${label}: ${problems.join("; ")}.`);
}

/** It allows anything if the library cannot write the schema as JSON. `validate` still checks the value. */
export function jsonSchemaOf(schema: Schema<unknown, unknown>): JsonSchema {
  try {
    return { ...schema["~standard"].jsonSchema?.input({ target: "draft-2020-12" }) };
  } catch {
    return {};
  }
}
