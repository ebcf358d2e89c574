"""Writes the outcome of a call as an MCP tool's result."""

import json
from base64 import b64encode
from urllib.parse import quote

from mcp import types

from guild.client.calls import Outcome
from guild.core.data_urls import read_data_url
from guild.core.errors import AskTimeout, Cancelled, GuildError, Refused, RemoteError
from guild.core.log import get_logger
from guild.core.outcomes import unwrap
from guild.core.users import ContentPart, ImagePart, TextPart, UserChatResponse


def result_of(outcome: Outcome, reference: str) -> types.CallToolResult:
    """Like a chat user, the caller learns a refusal's reason, but only a reference for an exception."""
    try:
        answer = unwrap(*outcome, UserChatResponse if outcome.name == UserChatResponse.__name__ else None)
    except Refused as refusal:
        return _error(refusal.reason)
    except Cancelled:
        return _error("The call was cancelled.")
    except AskTimeout:
        return _error("The tool did not answer in time. It may have done a part of what was asked.")
    except GuildError as error:
        error_type = error.error_type if isinstance(error, RemoteError) else type(error).__name__
        if error_type == "Unhandled":  # The arguments did not fit, so no handler ran.
            return _error(str(error).partition(": ")[2])
        get_logger().warning("An MCP tool failed", reference=reference, error_type=error_type)
        return _error(f"The tool failed. (reference {reference})")
    if isinstance(answer, UserChatResponse):
        if isinstance(answer.content, list):
            return types.CallToolResult(content=list(map(_block, answer.content)))
        answer = answer.content
    text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    structured = answer if isinstance(answer, dict) else None
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=structured)


def _error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _block(part: ContentPart) -> types.ContentBlock:
    if isinstance(part, TextPart):
        return types.TextContent(text=part.text)
    name = (part.alt if isinstance(part, ImagePart) else part.name) or part.type
    if not (inline := read_data_url(part.url)):
        return types.ResourceLink(name=name, uri=part.url)
    media_type, data = inline[0] or "application/octet-stream", b64encode(inline[1]).decode()
    if media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=media_type)
    file = types.BlobResourceContents(uri=f"attachment:{quote(name)}", mime_type=media_type, blob=data)
    return types.EmbeddedResource(resource=file)
