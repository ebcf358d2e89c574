export type { Duration } from "../duration.js";
export * from "../errors.js";
export type { Schema } from "../schema.js";
export { GuildClient, type ServiceOptions } from "./client.js";
export type { EventOptions } from "./events.js";
export type { CallOptions, ClientOptions } from "./http.js";
export type { ChatOptions, MainThread, Thread } from "./thread.js";
export type * from "./types.js";
