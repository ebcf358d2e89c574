"""One answer of a model, put together from its streamed chunks. No I/O.

Servers attach fields of their own to a message or a call, such as reasoning and its signature, and refuse the
next request if it lacks them. So every field is kept, whatever its name.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

Message = dict[str, Any]
Ending = Literal["normal", "length", "filtered", "other"]

_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "end_turn", "stop_sequence", "eos"), "normal"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    "eos_token": "normal",
    "content_filter": "filtered",
}
_LABELS = frozenset({"id", "type", "name", "format", "channel"})
"""Texts that come whole, and may be repeated in each chunk. Any other comes in pieces."""
_LONGEST_TOKEN = 15


class Usage(BaseModel, frozen=True):
    """The tokens of one call of a model. A count that the server does not give is 0."""

    model: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    """Among the prompt's."""
    reasoning_tokens: int = 0
    """Among the completion's."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Unanswered(Exception):
    """A request failed before its answer began, for a reason that may pass."""

    def __init__(self, problem: str, retry_after: float | None) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


@dataclass(slots=True)
class RequestedCall:
    index: int | None
    id: str
    name: str = ""
    arguments: str = ""
    attached: Message = field(default_factory=dict)


class Completion:
    def __init__(self) -> None:
        self.calls: list[RequestedCall] = []
        self.attached: Message = {}
        """The message's other fields. `content` has those of its parts that are not text."""
        self.finish_reason: str | None = None
        self._pieces: list[str] = []
        self._usage: Message = {}

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def ending(self) -> Ending:
        return _ENDINGS.get(str(self.finish_reason).lower(), "other")

    def usage(self, model: str) -> Usage:
        usage = self._usage
        return Usage(
            model=model,
            prompt_tokens=usage.get("prompt_tokens") or 0,
            completion_tokens=usage.get("completion_tokens") or 0,
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
        )

    def add(self, chunk: Message) -> str:
        """Add one chunk, and return the text that it brought."""
        self._usage = chunk.get("usage") or self._usage
        if not chunk.get("choices"):
            return ""
        choice = chunk["choices"][0]
        if self.finish_reason is None or self.ending == "normal":  # A later "stop" does not make it whole.
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = dict(choice.get("delta") or {})
        for piece in delta.pop("tool_calls", None) or ():
            self._add_to_call(dict(piece))
        text = self._text_of(delta.pop("content", None)) + (delta.pop("refusal", None) or "")
        _merge(self.attached, {name: value for name, value in delta.items() if name not in ("role", "index")})
        if text := text if self._pieces else text.lstrip():
            self._pieces.append(text)
        return text

    def _text_of(self, content: str | list[Message] | None) -> str:
        if not isinstance(content, list):
            return content or ""
        _merge(self.attached, {"content": [part for part in content if part.get("type") != "text"]})
        return "".join(part["text"] for part in content if part.get("type") == "text")

    def _add_to_call(self, piece: Message) -> None:
        index, id = piece.pop("index", None), piece.pop("id", None) or ""
        function = dict(piece.pop("function", None) or {})
        name, arguments = function.pop("name", None) or "", function.pop("arguments", None) or ""
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        # Some servers give every call the same index, or none. Some give no id either.
        alike = (each for each in reversed(self.calls) if each.index == index and id in ("", each.id))
        call = next(alike, None)
        if call is None or (name and call.name and (name != call.name or _follows(arguments, call))):
            self.calls.append(call := RequestedCall(index, id))
        call.name = call.name or name
        call.arguments += arguments
        _merge(call.attached, piece | ({"function": function} if function else {}))


def _follows(arguments: str, call: RequestedCall) -> bool:
    """Whether these arguments start an object, and the call already has a whole one."""
    try:
        return arguments.lstrip().startswith("{") and isinstance(json.loads(call.arguments), dict)
    except ValueError:
        return False


def _merge(whole: Message, piece: Message) -> None:
    for name, new in piece.items():
        old = whole.get(name)
        if new is None or new == []:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            _merge(old, new)
        elif isinstance(old, list) and isinstance(new, list):
            for item in new:
                if old and _continues(item, old[-1]):
                    _merge(old[-1], item)
                else:
                    old.append(item)
        elif not (isinstance(old, str) and isinstance(new, str)):
            whole[name] = new
        elif name in _LABELS or (new == old and len(new) > _LONGEST_TOKEN):
            whole[name] = new or old
        else:
            whole[name] = old + new


def _continues(item: Any, last: Any) -> bool:
    """Whether an item of a list is a further piece of the one before it."""
    if not (isinstance(item, dict) and isinstance(last, dict) and "index" in item):
        return False
    same_id = not (item.get("id") and last.get("id")) or item["id"] == last["id"]
    return same_id and all(item.get(name, last.get(name)) == last.get(name) for name in ("index", "type"))
