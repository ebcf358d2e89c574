"""A chat in the form that the chat completions API takes. No I/O."""

from base64 import b64decode
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any
from urllib.parse import unquote_to_bytes

from guild.builtin.llm_props import LLMAgentProps
from guild.builtin.llm_tools import ToolCall
from guild.core.users import ChatRequest, ContentPart, FilePart, ImagePart, TextPart

Message = dict[str, Any]


def opening_messages(request: ChatRequest, props: LLMAgentProps) -> list[Message]:
    """The system prompt, the history and the user's new message."""
    answered = {entry.conversation_id for entry in request.history if entry.role == "assistant"}
    said: list[tuple[str, list[Message]]] = []
    for entry in request.history:
        # An attachment that made its own turn fail must not make the next ones fail too.
        kinds = props.attachments if entry.role == "user" and entry.conversation_id in answered else ()
        said.append((entry.role, [_part(part, kinds) for part in entry.parts] or [_text(entry.text)]))
    said.append(
        ("user", [_part(part, props.attachments) for part in request.content] or [_text(request.text)])
    )
    messages = [{"role": "system", "content": props.system_prompt}] if props.system_prompt else []
    # Many models' templates refuse two messages in a row from one side.
    for role, run in groupby(said, itemgetter(0)):
        messages.append({"role": role, "content": _content([part for _, parts in run for part in parts])})
    return messages


def tool_messages(text: str, calls: Sequence[ToolCall], results: Sequence[str]) -> list[Message]:
    """The model's message that made the calls, and their results."""
    made = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    return [
        {"role": "assistant", "content": text or None, "tool_calls": made},
        *(
            {"role": "tool", "tool_call_id": call.id, "content": result}
            for call, result in zip(calls, results, strict=True)
        ),
    ]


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
