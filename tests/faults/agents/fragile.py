"""Agents that stop, or take their worker with them, where a test tells them to."""

import asyncio
import os
import signal
from pathlib import Path

from pydantic import BaseModel

from guild import Agent, event, message_handler, rpc


class Task(BaseModel):
    name: str
    fatal: bool = False
    freeze_once: Path | None = None
    """The first worker to get here makes this file, and stops itself with SIGSTOP."""
    die_once: Path | None = None
    """The same, with SIGKILL."""


class Where(BaseModel):
    pass


class Done(BaseModel):
    names: list[str] = []
    pids: list[int] = []


def is_first(marker):
    if marker is None or marker.exists():
        return False
    marker.touch()
    return True


class Clerk(Agent):
    state: Done

    @message_handler
    async def work(self, message: Task, ctx):
        if is_first(message.die_once):
            os.kill(os.getpid(), signal.SIGKILL)
        # A good message takes longer, so those beside a fatal one are still running when it strikes.
        await asyncio.sleep(0.02 if message.fatal else 0.1)
        if message.fatal:
            os._exit(3)
        # Last, so that on waking it commits before a heartbeat can tell it that it was given up.
        if is_first(message.freeze_once):
            os.kill(os.getpid(), signal.SIGSTOP)
        self.state.names.append(message.name)
        self.state.pids.append(os.getpid())
        await ctx.send("archive", message)

    @rpc
    async def where(self, message: Where, ctx) -> int:
        return os.getpid()


class Archive(Agent):
    state: Done

    @event
    async def file(self, message: Task, ctx):
        self.state.names.append(message.name)
