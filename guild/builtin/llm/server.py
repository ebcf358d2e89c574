"""The model's server, through the `openai` SDK. No other module imports the SDK or sees the key."""

import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import parse_qsl

import openai
import openai.resources.chat  # The SDK would import this at the first request, on the event loop.

from guild.builtin.llm.completion import Completion, Message, Unanswered
from guild.builtin.llm.props import LLMAgentProps
from guild.builtin.llm_server import ModelError
from guild.core.errors import GuildError

_NO_KEY = "no-key-given"  # The SDK insists on a key, and local servers want none.
_PASSING = (408, 409, 429)


class ModelServer:
    def __init__(self, props: LLMAgentProps) -> None:
        base_url, _, written = (props.base_url or os.environ.get("OPENAI_BASE_URL", "")).partition("?")
        variable, query = props.api_key_env or "OPENAI_API_KEY", dict(parse_qsl(written))
        key = os.environ.get(variable, "").strip()
        if not key and (props.api_key_env or not base_url):
            raise ModelError(f"The model's key is missing. Set {variable} in the worker's environment.")
        # The HTTP library would quote such a key in its error, in a form that `complete` cannot find.
        if not (key.isascii() and key.isprintable()):
            raise ModelError(f"{variable} holds characters that no key has. Set it to the key alone.")
        self._props, self._key = props, key or _NO_KEY
        self._client = openai.AsyncOpenAI(
            base_url=base_url or None,
            api_key=self._key,
            timeout=props.timeout,
            max_retries=0,
            default_query=query,
            default_headers={"api-key": self._key} if "api-version" in query else None,  # For Azure.
        )

    async def close(self) -> None:
        await self._client.close()

    async def complete(self, request: Message, show: Callable[[str], Awaitable[None]]) -> Completion:
        """Ask the model for one answer. Cancelling this closes the connection, which stops the server.

        It raises `Unanswered` if another try may succeed, and otherwise `ModelError`.
        """
        props, chunks, completion = self._props, None, Completion()
        options = {"stream_options": {"include_usage": True}} | props.options | request
        body = {name: value for name, value in options.items() if value is not None}
        problem, passing, retry_after = "ended its answer too early.", False, None
        try:
            # The SDK walks through what it is given by name, which takes long for a long history.
            async with await self._client.chat.completions.create(
                model=props.model, messages=[], stream=True, extra_body=body
            ) as chunks:
                async for chunk in chunks:
                    if text := completion.add(chunk.to_dict(warnings=False)):
                        await show(text)
            if completion.finish_reason:
                return completion
        except GuildError:
            raise
        except openai.APITimeoutError:
            problem = f"was silent for {props.timeout:g} s. Check it, or raise the agent's `timeout`."
            passing = chunks is None
        except openai.APIConnectionError:
            problem = "cannot be reached, or hung up. Check that it is running, and the agent's `base_url`."
            passing = chunks is None
        except Exception as error:
            # Servers quote the key that they refuse, and this text goes to the log and to Redis.
            problem = f"failed: {type(error).__name__}: {str(error).replace(self._key, '[key]')[:1000]}"
            if isinstance(error, openai.APIStatusError):
                passing = error.status_code in _PASSING or error.status_code >= 500
                retry_after = _retry_after(error.response.headers)
        # Raised out here, so that it does not carry the SDK's error, and with that the request's headers.
        problem = f"The model's server at {self._client.base_url.netloc.decode()} {problem}"
        raise Unanswered(problem, retry_after) if passing else ModelError(problem)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds for which the server asks to be left alone."""
    readers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for read in readers:
        with suppress(KeyError, ValueError):
            if (seconds := read()) > 0:
                return seconds
    return None
