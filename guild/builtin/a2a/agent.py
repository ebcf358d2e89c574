"""The agent that stands for an A2A server.

The task's id is recorded as soon as the server gives it. After a restart the agent follows that task again,
and does not start another.
"""

import asyncio
from contextlib import closing
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING

from pydantic import BaseModel

from guild.builtin.a2a.progress import Answer, Progress, ServerAway
from guild.builtin.a2a.props import A2AAgentProps
from guild.core.agent import Agent
from guild.core.context import Context
from guild.core.errors import Refused, RemoteError
from guild.core.handlers import event, rpc
from guild.core.ids import derive_id
from guild.core.messages import message_type
from guild.core.users import ChatRequest, UserChatResponse, text_of
from guild.core.workflows.retry import Retry

if TYPE_CHECKING:
    from guild.builtin.a2a.remote import RemoteTask

_ANSWER_TYPES: dict[str, type] = {"boolean": bool, "integer": int, "number": float}


@message_type("guild.CancelA2ATask")
class CancelTask(BaseModel):
    """The agent's note to itself, for a turn that ended before its task did."""

    task_id: str


class RemoteContext(BaseModel):
    context_id: str = ""
    owner: str = ""
    """A digest of the server, user and thread that it is for. No other is ever given it."""


class A2AAgent(Agent):
    """Hands each message to an A2A server, shows what that streams, and puts its questions to the user."""

    scope = "thread"
    props: A2AAgentProps
    state: RemoteContext
    _remote_task: "type[RemoteTask]"

    async def on_start(self) -> None:
        # The SDK takes long to import, for which the worker's other agents should not wait.
        self._remote_task = (await asyncio.to_thread(import_module, "guild.builtin.a2a.remote")).RemoteTask

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> UserChatResponse:
        """Answer a question in words."""
        with closing(self._remote_task(self.props, ctx)) as remote:
            task = await self._start(remote, message, ctx)
            if task.state in ("working", "asking"):
                await ctx.compensate(self.id, CancelTask(task_id=task.task_id))
                task = await self._finish(remote, task, ctx)
        if task.state == "refused":
            raise Refused(text_of(task.content))
        if task.state == "failed":
            raise RemoteError(f"The A2A task {task.task_id} failed: {text_of(task.content)}")
        return UserChatResponse(content=task.content)

    @event
    async def cancel_task(self, message: CancelTask, ctx: Context) -> None:
        await ctx.step(
            "cancel", self._remote_task(self.props, ctx).cancel, message.task_id, retry=self._retry()
        )

    async def _start(self, remote: "RemoteTask", message: ChatRequest, ctx: Context) -> Progress:
        owner = derive_id(repr((self.props.url, ctx.user_id, ctx.thread_id))) if ctx.user_id else ""
        context_id = self.state.context_id if owner and owner == self.state.owner else ""
        message_id = ctx.idempotency_key("send")

        # Not as the step's arguments, which would have to be the same on every run.
        async def send() -> Progress:
            return await remote.start(message.content or message.text, context_id, message_id)

        task = await ctx.step("send", send, retry=self._retry())
        self.state = RemoteContext(context_id=task.context_id, owner=owner)
        return task

    async def _finish(self, remote: "RemoteTask", task: Progress, ctx: Context) -> Progress:
        names, answer = (f"follow {number}" for number in count(1)), None
        while task.state in ("working", "asking"):
            name = next(names)
            if task.state == "asking":
                value = await _ask(task, ctx)
                answer = Answer(status_id=task.status_id, message_id=ctx.idempotency_key(name), value=value)
            task = await ctx.step(name, remote.follow, task, answer, retry=self._retry())
        return task

    def _retry(self) -> Retry:
        return Retry(self.props.attempts, delay=0.5, max_delay=15, on=ServerAway)


async def _ask(task: Progress, ctx: Context) -> object:
    text = text_of(task.content)
    if ctx.user_id is None:
        raise Refused(f"There is no user to answer the question: {text}")
    return await ctx.ask_user(text, expect=_ANSWER_TYPES.get(task.answer_type, str), pause_timeouts=True)
