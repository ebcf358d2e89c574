"""Reads the `data:` URLs in which images and files travel, for protocols that carry bytes."""

from base64 import b64decode
from urllib.parse import unquote_to_bytes


def read_data_url(url: str) -> tuple[str, bytes] | None:
    """The media type, which may be empty, and the bytes. None for an address, or for broken base64."""
    head, comma, data = url.partition(",")
    if not (comma and head.startswith("data:")):
        return None
    try:
        content = b64decode(data) if head.endswith(";base64") else unquote_to_bytes(data)
    except ValueError:
        return None
    return head.removeprefix("data:").removesuffix(";base64"), content
