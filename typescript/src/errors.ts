/** How the gateway says why it has turned a request away. */
export interface Problem {
  status: number;
  /** For programs. It stays the same when `detail` is reworded. */
  code: string;
  detail: string;
  /** In seconds. */
  retryAfter?: number;
  errorType?: string;
  /** The message may have arrived. Under this key it is safe to send again. */
  idempotencyKey?: string;
}

/** The base of every error that Guild throws. */
export class GuildError extends Error {
  override name = "GuildError";
  /** What the gateway said, if the error came from there. */
  declare problem?: Problem;
}

/** An agent or a handler is written in a way that cannot work. The message is not tried again. */
export class DefinitionError extends GuildError {
  override name = "DefinitionError";
}

/** An id, a duration or another argument is malformed. */
export class InvalidValue extends GuildError {
  override name = "InvalidValue";
}

/** A value cannot be stored and read back as it is, or does not fit its schema. */
export class InvalidMessage extends InvalidValue {
  override name = "InvalidMessage";
}

/** One of the guild's limits was passed. The message names its setting. */
export class LimitExceeded extends InvalidValue {
  override name = "LimitExceeded";
}

/** There is no such agent, route, thread or question. */
export class NotFound extends GuildError {
  override name = "NotFound";
}

export class UnknownAgent extends NotFound {
  override name = "UnknownAgent";
}

/** The question was answered already, has timed out, or never existed. */
export class QuestionClosed extends NotFound {
  override name = "QuestionClosed";
}

/** The responder declined the request. Throw it in a handler, and the asker gets the same message. */
export class Refused extends GuildError {
  override name = "Refused";
}

/** The handler has `busy: "reject"`, and is working on another request. */
export class Busy extends Refused {
  override name = "Busy";
}

/** The responder failed. */
export class RemoteError extends GuildError {
  override name = "RemoteError";
  /** The name of the responder's error. */
  errorType = "";
}

/** No answer came in time. Work that had started may still finish. */
export class AskTimeout extends GuildError {
  override name = "AskTimeout";
}

/** A step ran for longer than its `timeout`. */
export class StepTimeout extends GuildError {
  override name = "StepTimeout";
}

/** The conversation was cancelled, or the worker has stopped this run of the handler. */
export class Cancelled extends GuildError {
  override name = "Cancelled";
}

/** The handler has `busy: "supersede"`, and a newer request took this one's place. */
export class Superseded extends Cancelled {
  override name = "Superseded";
}

/** The ask would wait for an instance that is itself waiting for the answer. */
export class Deadlock extends GuildError {
  override name = "Deadlock";
}

/** Events after this cursor are no longer kept. Read the transcript, and follow from its cursor. */
export class CursorExpired extends GuildError {
  override name = "CursorExpired";
}

/** The guild or the gateway has too much to do. The message was not accepted. */
export class Overloaded extends GuildError {
  override name = "Overloaded";
}

/** The gateway, or Redis behind it, cannot be reached. */
export class Unavailable extends GuildError {
  override name = "Unavailable";
}

/** The gateway has refused the token, or the token does not allow this. */
export class Unauthorized extends GuildError {
  override name = "Unauthorized";
}
