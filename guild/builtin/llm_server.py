"""The model's server, through the `openai` SDK. No other module imports the SDK or sees the key."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import openai
import openai.resources.chat  # The SDK would import this at the first request, on the event loop.
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.chat_completion_chunk import ChoiceDeltaToolCall

from guild.builtin.llm_messages import Message
from guild.builtin.llm_props import LLMAgentProps
from guild.core.errors import GuildError

_NO_KEY = "no-key-given"  # The SDK insists on a key, and local servers want none.


class ModelError(GuildError):
    """The model's server cannot be reached, refused the request, or broke off its answer."""


@dataclass(slots=True)
class RequestedCall:
    index: int | None
    id: str
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Completion:
    """One answer of the model, put together from its chunks."""

    text: str = ""
    calls: list[RequestedCall] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    def add(self, chunk: ChatCompletionChunk) -> str:
        """Add one streamed chunk, and return the text that it brought."""
        if usage := chunk.usage:
            self.prompt_tokens, self.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        if not chunk.choices:
            return ""
        choice = chunk.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason
        if not choice.delta:
            return ""
        for piece in choice.delta.tool_calls or ():
            self._add_to_call(piece)
        text = choice.delta.content or choice.delta.refusal or ""
        text = text if self.text else text.lstrip()
        self.text += text
        return text

    def _add_to_call(self, piece: ChoiceDeltaToolCall) -> None:
        # Some servers give every call the same index, or none, and tell them apart by id.
        call = next((call for call in reversed(self.calls) if call.index == piece.index), None)
        if call is None or (piece.id and piece.id != call.id):
            self.calls.append(call := RequestedCall(piece.index, piece.id or ""))
        if piece.function:
            call.name = call.name or piece.function.name or ""
            call.arguments += piece.function.arguments or ""


class ModelServer:
    """A client of the model's server. A worker's instances, one per user, share its connections."""

    _shared: ClassVar[dict[object, "ModelServer"]] = {}

    def __init__(self, identity: object, base_url: str | None, key: str) -> None:
        self._identity = identity
        self._client = openai.AsyncOpenAI(base_url=base_url, api_key=key)
        self._key = key
        self._holders = 0

    @classmethod
    def acquire(cls, props: LLMAgentProps) -> "ModelServer":
        base_url = props.base_url or os.environ.get("OPENAI_BASE_URL") or None
        variable = props.api_key_env or "OPENAI_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not key and (props.api_key_env or base_url is None):
            raise ModelError(f"The model's key is missing. Set {variable} in the worker's environment.")
        # The HTTP library would quote such a key in its error, in a form that `complete` cannot find.
        if not (key.isascii() and key.isprintable()):
            raise ModelError(f"{variable} holds characters that no key has. Set it to the key alone.")
        identity = (asyncio.get_running_loop(), base_url, key)
        if identity not in cls._shared:
            cls._shared[identity] = cls(identity, base_url, key or _NO_KEY)
        server = cls._shared[identity]
        server._holders += 1
        return server

    async def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            del self._shared[self._identity]
            await self._client.close()

    async def complete(
        self,
        props: LLMAgentProps,
        messages: list[Message],
        tools: list[dict[str, Any]],
        *,
        may_call: bool,
        show: Callable[[str], Awaitable[None]],
    ) -> Completion:
        """Ask the model for one answer. Cancelling this closes the connection, which stops the server."""
        request: dict[str, Any] = {"model": props.model, "messages": messages}
        if tools:
            request |= {"tools": tools} if may_call else {"tools": tools, "tool_choice": "none"}
        client = self._client.with_options(timeout=props.timeout, max_retries=props.max_retries)
        completion, problem = Completion(), "ended its answer too early."
        try:
            async with await client.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}, extra_body=props.options
            ) as chunks:
                async for chunk in chunks:
                    if text := completion.add(chunk):
                        await show(text)
            if completion.finish_reason:
                return completion
        except GuildError:
            raise
        except openai.APITimeoutError:
            problem = f"was silent for {props.timeout:g} s. Check it, or raise the agent's `timeout`."
        except openai.APIConnectionError:
            problem = "cannot be reached, or hung up. Check that it is running, and the agent's `base_url`."
        except Exception as error:
            # Servers quote the key that they refuse, and this text goes to the log and to Redis.
            problem = f"failed: {type(error).__name__}: {str(error).replace(self._key, '[key]')[:1000]}"
        # Raised out here, so that it does not carry the SDK's error, and with that the request's headers.
        raise ModelError(f"The model's server at {client.base_url.netloc.decode()} {problem}")
