/** What the gateway returns. Its names are in camel case here; messages and answers keep their own. */

import type { JsonSchema } from "../schema.js";

/** Redis has the message. It may not have been handled yet. */
export interface Receipt {
  messageId: string;
  conversationId: string;
}

/** A `url` is a `data:` URL, or an address that Guild never fetches. */
export type ContentPart =
  | { type: "text"; text: string }
  | { type: "image"; url: string; alt?: string }
  | { type: "file"; url: string; name?: string; mediaType?: string };

export type Content = string | ContentPart[];

export interface ChatResponse {
  content: Content;
  format: "plain" | "markdown";
}

interface Shown {
  text: string;
  /** Markdown, rendered safely. Null for plain text. */
  html: string | null;
}

/** The answer that ended a turn. */
export interface Reply extends ChatResponse, Shown {}

export interface Question {
  id: string;
  text: string;
  /** What the answer must fit. */
  schema: JsonSchema;
  conversationId: string;
  askedAt: string | null;
  threadId: string | null;
  answered: boolean;
  answer: unknown;
}

export interface ToolUse {
  id: string;
  name: string;
  arguments: Record<string, unknown>;
  status: "waiting" | "running" | "done" | "failed" | "refused";
  result: string | null;
}

type Said =
  | { kind: "message"; message: { content: Content | null; target: string | null } }
  | { kind: "response"; message: ChatResponse }
  | { kind: "alert"; message: { title: string; content: string; level: "info" | "warning" | "error" } }
  | { kind: "question" | "question_closed"; message: Question }
  | { kind: "tool"; message: ToolUse };

interface InTurn extends Shown {
  conversationId: string;
  /** Whether this is the answer, or the alert, with which the turn ended. */
  endsTurn: boolean;
}

/**
 * `ready` comes first, and again after each reconnection. `chunk` is a piece of an answer, and `reset` takes the
 * pieces back. After `changed`, read the transcript and the threads again.
 */
export type UserEvent = { cursor: string } & (
  | { kind: "ready"; userId: string; questions: Question[] }
  | (InTurn & { thread: string | null } & (Said | { kind: "chunk" | "reset" | "changed" }))
);

export type TranscriptEntry = InTurn & { at: string } & (
    | Said
    | { kind: "answer"; message: Question }
    | { kind: "stopped" }
  );

/** All that a screen needs to draw a thread. */
export interface Transcript {
  entries: TranscriptEntry[];
  /** The events after it continue `entries` and `drafts`. */
  cursor: string;
  /** What has been streamed so far of an open turn's answer, by conversation id. */
  drafts: Record<string, string>;
  /** The conversation ids of the open turn and of those queued behind it. */
  turns: string[];
  questions: Question[];
}

export interface ThreadInfo {
  id: string;
  title: string;
  updatedAt: string;
}

export interface AgentCard {
  id: string;
  name: string;
  description: string;
  /** Whether it is this user's default target. */
  default: boolean;
}

// These hold the application's own data.
const OPAQUE = new Set(["schema", "answer", "arguments", "drafts"]);

export function inCamelCase<T>(value: unknown): T {
  if (Array.isArray(value)) return value.map(inCamelCase) as T;
  if (typeof value !== "object" || value === null) return value as T;
  const entries = Object.entries(value).map(([name, item]) => [
    name.replace(/_([a-z])/g, (_, letter: string) => letter.toUpperCase()),
    OPAQUE.has(name) ? item : inCamelCase(item),
  ]);
  return Object.fromEntries(entries);
}
