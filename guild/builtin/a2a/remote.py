"""One task at an A2A server, through the SDK's client. No other module sees the token."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import cache
from itertools import groupby
from typing import Any, cast
from urllib.parse import urlsplit

import httpx
from a2a import types
from a2a.client import (
    A2ACardResolver,
    A2AClientError,
    A2AClientTimeoutError,
    Client,
    ClientConfig,
    ClientFactory,
)
from a2a.helpers import get_artifact_text, get_message_text, new_data_part
from a2a.types import TaskState
from a2a.utils import errors
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES

from guild.builtin.a2a.parts import SCHEMA_KEY, read_parts, write_parts
from guild.builtin.a2a.progress import Answer, Progress, ServerAway
from guild.builtin.a2a.props import A2AAgentProps
from guild.core.context import Context
from guild.core.errors import DefinitionError, GuildError, LimitExceeded, Refused, RemoteError
from guild.core.users import ContentPart, text_of

_tls = cache(httpx.create_ssl_context)  # Making one reads all the certificates.
_ENDINGS = {
    TaskState.TASK_STATE_REJECTED: "The remote agent declined.",
    TaskState.TASK_STATE_CANCELED: "The remote agent cancelled the task.",
    TaskState.TASK_STATE_AUTH_REQUIRED: "The remote agent needs a sign-in.",
}


class RemoteTask:
    """A watcher keeps this up to date in the background, and the agent's steps report where it stands.

    The steps are short, because a cancel waits for the one that is running. Each may be the first to run in
    its process, and then starts a watcher from its arguments alone.
    """

    def __init__(self, props: A2AAgentProps, ctx: Context) -> None:
        self._props = props
        self._ctx = ctx
        self._task = types.Task()
        self._size = 0
        self._answered: str | None = None
        """The id of the status whose question has its answer, while the task may still show that status."""
        self._shown: dict[str, list[str]] = {}
        self._watcher: asyncio.Task[Progress] | None = None
        self._named = asyncio.Event()

    async def start(self, content: str | list[ContentPart], context_id: str, message_id: str) -> Progress:
        """Return at the server's first word, which names the task."""
        parts = write_parts(content)
        message = types.Message(message_id=message_id, context_id=context_id, role="ROLE_USER", parts=parts)
        watcher = self._watch(self._run("", message))
        watcher.add_done_callback(lambda _: self._named.set())
        self._named.clear()
        await self._named.wait()
        return self._report(watcher, self._task.id, self._task.context_id)

    async def follow(self, task: Progress, answer: Answer | None) -> Progress:
        """Return once the task has ended or asks, or else after a while. The answer is sent if it is due."""
        watcher = self._watcher or self._watch(self._resume(task, answer))
        await asyncio.wait([watcher], timeout=self._props.poll_interval)
        return self._report(watcher, task.task_id, task.context_id)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def cancel(self, task_id: str) -> None:
        async with self._connect() as (client, _):
            with suppress(
                errors.TaskNotCancelableError, errors.TaskNotFoundError, errors.UnsupportedOperationError
            ):
                await client.cancel_task(types.CancelTaskRequest(id=task_id))

    def _watch(self, work: Coroutine[Any, Any, Progress]) -> asyncio.Task[Progress]:
        self._watcher = asyncio.create_task(work, name="guild-a2a-watcher")
        return self._watcher

    def _report(self, watcher: asyncio.Task[Progress], task_id: str, context_id: str) -> Progress:
        if not watcher.done():
            return Progress(state="working", task_id=task_id, context_id=context_id)
        self._watcher = None
        return watcher.result()

    async def _resume(self, task: Progress, answer: Answer | None) -> Progress:
        if answer is None:
            return await self._run(task.task_id, None)
        value, self._answered = answer.value, answer.status_id
        message = types.Message(
            message_id=answer.message_id,
            task_id=task.task_id,
            context_id=task.context_id,
            role="ROLE_USER",
            parts=[types.Part(text=value) if isinstance(value, str) else new_data_part(value)],
        )
        try:
            return await self._run(task.task_id, message)
        except Refused as refusal:
            if self._answered is None:
                raise
            again = self._progress()  # The answer was not accepted, so the question stands.
            return again.model_copy(update={"content": f"{text_of(again.content)}\n\n{refusal.reason}"})

    async def _run(self, task_id: str, message: types.Message | None) -> Progress:
        """Follow the task until it is at rest. A stream that breaks off is opened again."""
        async with self._connect() as (client, streams):
            if task_id:
                await self._read(client, task_id)
            if message and (not task_id or self._answered is not None):
                await self._send(client, message)
            while not self._at_rest():
                if streams:
                    # Whatever has gone wrong, reading the task will either mend it or say why not.
                    with suppress(errors.A2AError):
                        await self._listen(client.subscribe(types.SubscribeToTaskRequest(id=self._task.id)))
                if not self._at_rest():
                    await asyncio.sleep(self._props.poll_interval)
                await self._read(client, self._task.id)
        return self._progress()

    async def _send(self, client: Client, message: types.Message) -> None:
        try:
            await self._listen(client.send_message(types.SendMessageRequest(message=message)))
        except A2AClientError:
            if not self._task.id or self._answered is not None:
                raise  # Nothing shows that the message has arrived.
        if not (self._task.id or self._at_rest()):
            raise errors.InvalidAgentResponseError("It gave neither a task nor a message.")

    async def _listen(self, stream: AsyncIterator[types.StreamResponse]) -> None:
        async with aclosing(cast("AsyncGenerator[types.StreamResponse]", stream)) as events:
            async for event in events:
                await self._apply(event)
                if self._at_rest():
                    return
                if self._task.id:
                    self._named.set()

    async def _read(self, client: Client, task_id: str) -> None:
        await self._apply(types.StreamResponse(task=await client.get_task(types.GetTaskRequest(id=task_id))))

    async def _apply(self, event: types.StreamResponse) -> None:
        task = self._task
        if event.HasField("task"):
            task.CopyFrom(event.task)
            for artifact in task.artifacts:
                await self._show(artifact)
        elif event.HasField("message"):
            task.context_id = event.message.context_id or task.context_id
            task.status.CopyFrom(types.TaskStatus(state="TASK_STATE_COMPLETED", message=event.message))
        elif event.HasField("status_update"):
            update = event.status_update
            task.id, task.context_id, self._answered = update.task_id, update.context_id, None
            task.status.CopyFrom(update.status)
            if not self._at_rest() and (text := get_message_text(update.status.message)):
                await self._ctx.stream(text + "\n")
        elif event.HasField("artifact_update"):
            task.id, task.context_id = event.artifact_update.task_id, event.artifact_update.context_id
            await self._add(event.artifact_update.artifact, append=event.artifact_update.append)
        if task.status.state != TaskState.TASK_STATE_INPUT_REQUIRED or _id_of(task.status) != self._answered:
            self._answered = None

    async def _add(self, artifact: types.Artifact, *, append: bool) -> None:
        known = next(
            (each for each in self._task.artifacts if each.artifact_id == artifact.artifact_id), None
        )
        if known and append:
            known.parts.extend(artifact.parts)
            await self._stream(artifact.artifact_id, get_artifact_text(artifact, ""))
        else:
            self._size = max(self._size - (known.ByteSize() if known else 0), 0)
            (known or self._task.artifacts.add()).CopyFrom(artifact)
            await self._show(artifact)
        self._size += sum(part.ByteSize() for part in artifact.parts)
        if self._size > self._ctx.settings.max_message_bytes:
            raise LimitExceeded("max_message_bytes", "The A2A server's answer is too large.")

    async def _show(self, artifact: types.Artifact) -> None:
        """Stream what is new in it. Streamed text cannot be taken back, but the answer replaces it."""
        text, shown = get_artifact_text(artifact, ""), "".join(self._shown.get(artifact.artifact_id, ()))
        if text.startswith(shown):
            await self._stream(artifact.artifact_id, text[len(shown) :])

    async def _stream(self, artifact_id: str, text: str) -> None:
        if text:
            gap = "\n" if self._shown and artifact_id not in self._shown else ""
            self._shown.setdefault(artifact_id, []).append(text)
            await self._ctx.stream(gap + text)

    def _at_rest(self) -> bool:
        state = self._task.status.state
        return state in TERMINAL_TASK_STATES or (state in INTERRUPTED_TASK_STATES and self._answered is None)

    def _progress(self) -> Progress:
        task, status = self._task, self._task.status
        said = read_parts(status.message.parts)
        progress = Progress(state="working", task_id=task.id, context_id=task.context_id)
        if status.state == TaskState.TASK_STATE_COMPLETED:
            last = [each.parts for each in task.history if each.role == types.Role.ROLE_AGENT][-1:]
            made = read_parts(part for artifact in task.artifacts for part in _whole(artifact.parts))
            progress.state, progress.content = "answered", made or said or read_parts(last[0] if last else ())
        elif status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
            progress.state, progress.status_id = "asking", _id_of(status)
            progress.content = text_of(said) or "The remote agent needs more from you."
            with suppress(ValueError, TypeError):  # Few servers give a schema.
                progress.answer_type = str(status.message.metadata[SCHEMA_KEY]["type"])
        elif status.state == TaskState.TASK_STATE_FAILED:
            progress.state, progress.content = "failed", text_of(said)
        elif status.state in _ENDINGS:
            progress.state, progress.content = "refused", text_of(said) or _ENDINGS[status.state]
        return progress

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple[Client, bool]]:
        """A client, and whether the server streams. Of the card's addresses, only the paths are used."""
        props, token = self._props, _token(self._props.token_env)
        headers, origin = {"Authorization": f"Bearer {token}"} if token else {}, urlsplit(props.url)
        try:
            async with httpx.AsyncClient(headers=headers, timeout=props.timeout, verify=_tls()) as http:
                card = await A2ACardResolver(http, props.url).get_agent_card()
                for each in card.supported_interfaces:
                    each.url = (
                        urlsplit(each.url)._replace(scheme=origin.scheme, netloc=origin.netloc).geturl()
                    )
                streams = card.capabilities.streaming
                config = ClientConfig(
                    httpx_client=http,
                    polling=not streams,
                    supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
                )
                yield ClientFactory(config).create(card), streams
            return
        except errors.A2AError as error:
            problem = self._explain(error, token)
        # Raised out here, so that it does not carry the SDK's error, and with that the request's headers.
        raise problem

    def _explain(self, error: errors.A2AError, token: str) -> GuildError:
        server, cause = f"The A2A server at {urlsplit(self._props.url).netloc}", error.__cause__
        text = (str(error).replace(token, "[token]") if token else str(error))[:1000]
        if isinstance(cause, httpx.HTTPStatusError):
            status = cause.response.status_code
            if status >= 500 or status in (408, 429):
                return ServerAway(f"{server} answered {status}.")
            return RemoteError(f"{server} answered {status}. Check the agent's `url` and `token_env`.")
        if isinstance(error, A2AClientTimeoutError) and not self._task.id:
            # It may be working on the message, and might do so twice if it were sent again.
            return RemoteError(
                f"{server} was silent for {self._props.timeout:g} s. Raise the agent's `timeout`."
            )
        if isinstance(cause, httpx.RequestError):
            return ServerAway(f"{server} cannot be reached, or hung up. Check it, and the agent's `url`.")
        if isinstance(error, errors.InvalidParamsError | errors.ContentTypeNotSupportedError):
            return Refused(text)
        return RemoteError(f"{server} failed: {text}")


def _token(variable: str | None) -> str:
    token = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (token and token.isascii() and token.isprintable()):
        raise DefinitionError(
            f"The A2A server's token is missing. Set {variable} in the worker's environment."
        )
    return token


def _id_of(status: types.TaskStatus) -> str:
    return status.message.message_id or status.timestamp.ToJsonString()


def _whole(parts: Iterable[types.Part]) -> Iterable[types.Part]:
    """An artifact that was streamed has a part for each piece."""
    for is_text, run in groupby(parts, lambda part: part.HasField("text")):
        alike = list(run)
        yield from [types.Part(text="".join(part.text for part in alike))] if is_text else alike
