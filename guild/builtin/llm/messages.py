"""A chat in the form that the chat completions API takes. No I/O."""

from base64 import b64decode
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, zip_longest
from typing import Any
from urllib.parse import unquote_to_bytes

from guild.builtin.llm.calls import ToolCall
from guild.builtin.llm.completion import Message
from guild.builtin.llm.props import LLMAgentProps
from guild.core.users import ChatRequest, ContentPart, FilePart, ImagePart, ModelRound, TextPart

_NO_RESULT = "Error: The turn ended before this call did. It may or may not have run."
_NO_ANSWER = "[This turn ended without an answer.]"


def opening_messages(
    request: ChatRequest, props: LLMAgentProps, conversation_id: str, instruction: str | None
) -> list[Message]:
    """The system prompt, the history with its tool rounds, and the user's new message."""
    system = "\n\n".join(filter(None, [props.system_prompt, instruction]))
    messages = [{"role": "system", "content": system}] if system else []
    # Many models' templates refuse two messages in a row from one side.
    for role, run in groupby(_said(request, props, conversation_id), lambda each: each.get("side")):
        if role is None:
            messages += run
            continue
        said = list(run)
        if role == "user" and messages and messages[-1]["role"] == "tool":  # Mistral refuses that order.
            messages.append({"role": "assistant", "content": _NO_ANSWER})
        content = _content([part for each in said for part in each["parts"]])
        messages.append(_with(said[-1].get("attached", {}), role, content))
    return messages


def round_messages(
    text: str, attached: Message, calls: Sequence[ToolCall], results: Sequence[str]
) -> list[Message]:
    """The model's message, and a result for each of its calls, also for those that have none yet."""
    message = _with(attached, "assistant", text or (None if calls else "(nothing)"))
    for call in calls:
        function = call.attached.get("function", {}) | {"name": call.name, "arguments": call.arguments}
        made = call.attached | {"id": call.id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(made)
    told = zip_longest([call.id for call in calls], results, fillvalue=_NO_RESULT)
    return [message, *({"role": "tool", "tool_call_id": id, "content": result} for id, result in told)]


def _said(request: ChatRequest, props: LLMAgentProps, conversation_id: str) -> Iterator[Message]:
    """Yields a tool round's messages as they are, and anything else as a `side` and its `parts`."""
    rounds: dict[str, list[ModelRound]] = defaultdict(list)
    attached: dict[str, Message] = {}
    for round in request.rounds:
        if round.messages[0].get("tool_calls"):
            rounds[round.conversation_id].append(round)
        elif round.model == props.model:
            attached[round.conversation_id] = round.messages[0]
    answers = {entry.conversation_id: entry for entry in request.history if entry.role == "assistant"}
    for entry in request.history:
        turn, text = entry.conversation_id, entry.text
        # An attachment that made its own turn fail must not make the next ones fail too.
        kinds = props.attachments if entry.role == "user" and turn in answers else ()
        if is_answer := answers.get(turn) is entry:
            for round in rounds[turn]:  # The answer starts with what the model said beside its calls.
                if round.model == props.model and isinstance(beside := round.messages[0]["content"], str):
                    text = text.removeprefix(beside).lstrip() or text
        parts = [_part(part, kinds) for part in entry.parts] or [_text(text)]
        yield {"side": entry.role, "parts": parts, "attached": attached.get(turn, {}) if is_answer else {}}
        if entry.role == "user":
            yield from _replayed(rounds[turn], props.model)
    parts = [_part(part, props.attachments) for part in request.content] or [_text(request.text)]
    yield {"side": "user", "parts": parts}
    yield from _replayed(rounds[conversation_id], props.model)


def _replayed(rounds: list[ModelRound], model: str) -> Iterator[Message]:
    """Another model's calls go as text, since servers check the ids and signatures of calls as their own."""
    own = all(round.model == model for round in rounds)
    for round in rounds:
        message, *results = round.messages
        if own:
            yield from round.messages
            continue
        for call, result in zip(message["tool_calls"], results, strict=True):
            made = f"{call['function']['name']}({call['function']['arguments']})"
            yield {"side": "user", "parts": [_text(f"[The tool call {made} returned: {result['content']}]")]}


def _with(attached: Message, role: str, content: Any) -> Message:
    """A message, with what its server had attached to it."""
    if parts := attached.get("content"):
        content = [*parts, *([_text(content)] if isinstance(content, str) else content or ())]
    return attached | {"role": role, "content": content}


def _content(parts: list[Message]) -> Any:
    """Return a message's content, as plain text if possible, since some servers accept nothing else."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def _part(part: ContentPart, kinds: Collection[str]) -> Message:
    if isinstance(part, TextPart):
        return _text(part.text)
    label = f"{part.type} {part.alt if isinstance(part, ImagePart) else part.name}".strip()
    # Given an address, the server would fetch whatever a user names, from inside its own network.
    if not part.url.startswith("data:"):
        return _text(f"[Attached {label}, which you cannot open: {part.url}]")
    if isinstance(part, FilePart) and (text := _read_text(part)) is not None:
        return _text(f"[Attached {label}]\n{text}")
    if part.type not in kinds:
        return _text(f"[Attached {label}, which you cannot open]")
    if isinstance(part, ImagePart):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"filename": part.name or "file", "file_data": part.url}}


def _read_text(part: FilePart) -> str | None:
    header, _, data = part.url.removeprefix("data:").partition(",")
    if any(kind.startswith(("text/", "application/json")) for kind in (header, part.media_type)):
        with suppress(ValueError):
            return (b64decode(data) if header.endswith(";base64") else unquote_to_bytes(data)).decode()
    return None


def _text(text: str) -> Message:
    return {"type": "text", "text": text}
