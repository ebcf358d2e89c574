"""The agent that runs a generated handler, and the peer that the handler talks to."""

import asyncio
import time
from contextlib import contextmanager
from functools import lru_cache
from zlib import crc32

from pydantic import BaseModel

from guild import Agent, AskTimeout, Context, Deferred, Refused, event, rpc
from tests.journal.generated.oracle import Event

USER = "ann"
LAST_WORDS = "That was all."
GATHERED = ("", "-b", "-c")
"""What the keys of a case's peers end in."""
_LONG = 3600

cases = {}
"""The cases that are running, by their instance's key."""


class Start(BaseModel):
    pass


class Note(BaseModel):
    label: str


class Sent(BaseModel):
    label: str
    stamp: str


class Request(BaseModel):
    label: str
    stamp: str
    pause: float = 0
    ends: str = ""
    agrees: bool = False


class Due(BaseModel):
    label: str
    request: Deferred


class Declined(Exception):
    pass


class Flaky(Exception):
    """Nothing catches it, so it leads to a retry, unless it ends a task that nobody waits for."""


class SubjectState(BaseModel):
    stamp: str = ""
    spare: list[str] = []


class Subject(Agent):
    state: SubjectState

    @event
    async def start(self, message: Start, ctx: Context) -> None:
        case = cases[self.id.key]
        case.runs += 1
        script = Script(case, self, ctx)
        try:
            await _compiled(case.program.source)(script)
            script.record("handler", "returned")
        finally:
            script.over = True

    @event
    async def spare(self, message: Note, ctx: Context) -> None:
        self.state.spare.append(message.label)


class PeerState(BaseModel):
    received: list[str] = []


class Peer(Agent):
    state: PeerState

    @event
    async def sent(self, message: Sent, ctx: Context) -> None:
        self.state.received.append(message.label)

    @rpc
    async def request(self, message: Request, ctx: Context) -> str:
        self.state.received.append(message.label)
        if message.agrees:
            await ctx.agree()
        if message.ends == "refused":
            await ctx.flush()
            raise Refused("no")
        if message.ends == "timeout":
            return ctx.defer()
        if message.pause:
            await ctx.send(self.id, Due(label=message.label, request=ctx.defer()), delay=message.pause)
        return message.label

    @event
    async def close_events(self, message: Start, ctx: Context) -> None:
        await ctx.ask_user(LAST_WORDS, user_id=USER)

    @event
    async def due(self, message: Due, ctx: Context) -> None:
        await ctx.reply(message.request, message.label)


@lru_cache(maxsize=1000)
def _compiled(source):
    scope = {"asyncio": asyncio, "Expected": (Declined, Refused, AskTimeout)}
    exec(source, scope)
    return scope["handler"]


def history_number(stamp):
    return int(stamp.split("~")[2]) if stamp else 0


class Script:
    """What a generated handler calls. Each method makes one call of `ctx`, and records how that went."""

    def __init__(self, case, agent, ctx):
        self.case, self.agent, self.ctx = case, agent, ctx
        self.peer = f"peer/{case.key}"
        self.over = False
        self._tasks = []

    def record(self, label, verb, value=""):
        if self.over:
            raise asyncio.CancelledError  # A task that outlives its handler must leave the state alone.
        state = self.agent.state
        number = self.case.extend(history_number(state.stamp), Event(label, verb, str(value)))
        state.stamp = f"stamp~{self.case.key}~{number}~"

    @property
    def stamp(self):
        """For a call's content. A retry has another history, and its calls must still be the same."""
        return "" if self.case.program.retries else self.agent.state.stamp

    @contextmanager
    def _calling(self, label, remark=""):
        self.record(label, "called", remark)
        try:
            yield lambda value: self.record(label, "gave", value)
        except asyncio.CancelledError:
            self.record(label, "cancelled")
            raise
        except Exception as error:
            self.record(label, "raised", error if isinstance(error, Declined) else type(error).__name__)
            raise

    def start(self, coroutine):
        self._tasks.append(task := asyncio.create_task(coroutine))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Or asyncio would log it.
        return task

    def note(self, value):
        self.record("handler", "saw", value)

    def coin(self):
        """It depends on all that the handler has seen, or in one that is retried, on nothing."""
        history = self.case.histories[history_number(self.stamp)]
        return crc32(repr(history or self.case.program.name).encode()) % 2

    def uuid(self, label):
        self.record(label, "gave", self.ctx.uuid())

    def now(self, label):
        self.record(label, "gave", self.ctx.now())

    def flaky(self, label):
        if self.ctx.attempt == 1:
            self.record(label, "raised", "Flaky")
            raise Flaky

    async def send(self, label):
        self.record(label, "sent")
        await self.ctx.send(self.peer, Sent(label=label, stamp=self.stamp))

    async def flush(self, label):
        with self._calling(label) as gave:
            gave(await self.ctx.flush())

    async def sleep(self, label, pause):
        with self._calling(label) as gave:
            gave(await self.ctx.sleep(pause))

    async def ask(self, label, pause=0, ends="", agrees=False):
        with self._calling(label, "agrees" if agrees else "") as gave:
            request = Request(label=label, stamp=self.stamp, pause=pause, ends=ends, agrees=agrees)
            on_agree = (lambda: self.record(label, "agreed")) if agrees else None
            timeout = 0.01 if ends == "timeout" else _LONG
            gave(await self.ctx.ask(self.peer, request, timeout=timeout, on_agree=on_agree))

    async def gather(self, label, quorum):
        with self._calling(label) as gave:
            peers, request = [self.peer + end for end in GATHERED], Request(label=label, stamp=self.stamp)
            gathered = await self.ctx.gather(peers, request, timeout=_LONG, quorum=quorum)
            gave([peer.key for peer in gathered.replies])

    async def ask_user(self, label):
        with self._calling(label) as gave:
            gave(await self.ctx.ask_user(f"{self.case.key} {label} {self.stamp}", user_id=USER))

    async def wait_for(self, label, pause, timeout=_LONG, shared=False):
        """It posts the note that it waits for. With `shared`, it takes any that was posted that way."""
        shared = shared and not self.case.program.retries  # A failed attempt keeps the notes that it took.
        posted = f"{label}/shared" if shared else label
        self.record(label, "posted", posted)
        await self.ctx.send(self.agent.id, Note(label=posted), delay=pause or None)

        def match(note):
            return note.label.endswith("/shared") if shared else note.label == label

        with self._calling(label) as gave:
            gave((await self.ctx.wait_for(Note, match=match, timeout=timeout)).label)

    async def step(self, label, pause=0, ends="", plain=False):
        def end():
            if ends == "flaky" and self.ctx.attempt == 1:
                raise Flaky
            if ends == "declined":
                raise Declined(self.case.start_step(label))
            return self.case.start_step(label)

        def in_thread(stamp):
            time.sleep(pause)
            return end()

        async def in_loop(stamp):
            try:
                await asyncio.sleep(pause)
                return end()
            finally:
                await asyncio.sleep(0)  # A cancelled step takes time to unwind.

        with self._calling(label) as gave:
            gave(await self.ctx.step(label, in_thread if plain else in_loop, self.stamp))
