"""Turns errors into the one JSON form that clients get, over HTTP and on a socket."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from math import ceil
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from guild.client.idempotency import KeyReused
from guild.core import errors
from guild.core.log import get_logger


class Problem(BaseModel):
    status: int
    code: str
    """For programs. It stays the same when `detail` is reworded."""
    detail: str
    retry_after: int | None = None
    """Seconds."""
    idempotency_key: str | None = None
    """The message may have arrived. Under this key it is safe to send again."""


class Rejected(errors.GuildError):
    """Raised when the gateway itself refuses a request."""

    def __init__(self, status: int, code: str, detail: str, *, retry_after: float | None = None) -> None:
        super().__init__(detail)
        wait = None if retry_after is None else ceil(retry_after)
        self.problem = Problem(status=status, code=code, detail=detail, retry_after=wait)


# Errors whose text is written for the user. The first match wins.
_TOLD: tuple[tuple[type[errors.GuildError], int, str], ...] = (
    (errors.CursorExpired, 410, "cursor_expired"),
    (errors.QuestionClosed, 404, "question_closed"),
    (errors.NotFound, 404, "not_found"),
    (KeyReused, 422, "key_reused"),
    (errors.InvalidValue, 422, "invalid"),
    (errors.Refused, 422, "refused"),
    (errors.Cancelled, 409, "cancelled"),
    (errors.RemoteError, 502, "agent_failed"),
    (errors.AskTimeout, 504, "timeout"),
)


def problem_for(error: Exception) -> Problem:
    match error:
        case Rejected():
            return error.problem
        case HTTPException():
            code = "too_large" if error.status_code == 413 else HTTPStatus(error.status_code).name.lower()
            return Problem(status=error.status_code, code=code, detail=str(error.detail))
        case RequestValidationError(body=bytes()):
            detail = "Send the body as JSON, with the header Content-Type: application/json."
            return Problem(status=415, code="not_json", detail=detail)
        case RequestValidationError() | ValidationError():
            return Problem(status=422, code="invalid", detail=_explain(error.errors()))
        case errors.LimitExceeded(limit="max_message_bytes"):
            return Problem(status=413, code="too_large", detail=str(error))
        case errors.LimitExceeded(limit="max_threads"):
            return Problem(status=422, code="too_many_threads", detail=str(error))
        case errors.Overloaded():
            detail = "The guild has too much work waiting. Try again later."
            return Problem(status=503, code="overloaded", detail=detail, retry_after=5)
    for kind, status, code in _TOLD:
        if isinstance(error, kind):
            return Problem(status=status, code=code, detail=str(error))
    # The text of any other error may name Redis's address, so only the log gets it.
    get_logger().warning("The gateway could not reach the guild", why=errors.describe(error))
    problem = unavailable().problem
    if isinstance(error, errors.SendUncertain):
        problem.idempotency_key = error.idempotency_key
    return problem


def unavailable() -> Rejected:
    return Rejected(503, "unavailable", "The guild cannot be reached. Try again shortly.", retry_after=1)


def response_for(error: Exception, problem: Problem | None = None) -> Response:
    problem = problem or problem_for(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if problem.retry_after is not None:
        headers["Retry-After"] = str(problem.retry_after)
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    # Escaped to ASCII, because the detail may quote input that is not valid Unicode.
    body = json.dumps(problem.model_dump(exclude_none=True))
    return Response(body, problem.status, headers, media_type="application/json")


def _explain(mistakes: Sequence[Mapping[str, Any]]) -> str:
    places = [(".".join(map(str, each["loc"])), each["msg"]) for each in mistakes[:3]]
    return "; ".join(f"{place}: {text}" if place else text for place, text in places)[:1000]
