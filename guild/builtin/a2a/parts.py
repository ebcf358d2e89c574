"""Converts between the parts of an A2A message and Guild's content. No address in either is ever fetched."""

import json
from base64 import b64encode
from collections.abc import Iterable

from a2a.helpers import get_data_parts
from a2a.types import Part

from guild.core.data_urls import read_data_url
from guild.core.users import ContentPart, FilePart, ImagePart, TextPart

SCHEMA_KEY = "responseSchema"
"""In the metadata of a message that asks for input: the JSON Schema that the answer must fit."""

_ANY_BYTES = "application/octet-stream"


def read_parts(parts: Iterable[Part]) -> str | list[ContentPart]:
    """Text if there is nothing else. Data is written out as JSON text."""
    content = list(map(_read, parts))
    texts = [part.text for part in content if isinstance(part, TextPart)]
    return "\n".join(texts) if len(texts) == len(content) else content


def write_parts(content: str | list[ContentPart]) -> list[Part]:
    return [Part(text=content)] if isinstance(content, str) else list(map(_write, content)) or [Part(text="")]


def _read(part: Part) -> ContentPart:
    if part.HasField("data"):
        return TextPart(text=json.dumps(get_data_parts([part])[0], ensure_ascii=False))
    if not (part.HasField("raw") or part.HasField("url")):
        return TextPart(text=part.text)
    media_type = part.media_type or _ANY_BYTES
    url = part.url or f"data:{media_type};base64,{b64encode(part.raw).decode()}"
    if media_type.startswith("image/"):
        return ImagePart(url=url, alt=part.filename)
    return FilePart(url=url, name=part.filename, media_type=media_type)


def _write(part: ContentPart) -> Part:
    if isinstance(part, TextPart):
        return Part(text=part.text)
    name, media_type = (part.alt, "image/*") if isinstance(part, ImagePart) else (part.name, part.media_type)
    if inline := read_data_url(part.url):
        return Part(raw=inline[1], filename=name, media_type=inline[0] or media_type)
    return Part(url=part.url, filename=name, media_type=media_type)
