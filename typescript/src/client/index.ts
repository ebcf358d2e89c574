export type { Duration } from "../duration.js";
export * from "../errors.js";
export type { Schema } from "../schema.js";
