"""A handler that waits in each kind of call. `sample.json` holds their journals, so they must not change.

Each case runs in the instance `waiter/<case>`, and notes there what its calls gave it. What it sends goes to
`peer/<case>`, which keeps it all, and its steps are recorded outside. So a lost or repeated call shows.
"""

import asyncio
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

from pydantic import BaseModel

import guild
from guild import Agent, ChatRequest, Context, Deferred, Failure, GuildError, LLMAgent, Refused, event, rpc
from tests.released.format_1 import outside
from tests.released.format_1.agents import LIFETIME

NAP = timedelta(days=40 * 365)
CASES = {}

PLAIN_ERRORS = """
    AskTimeout BrokerError Busy Cancelled CursorExpired Deadlock DefinitionError DialogueClosed DialogueError
    GuildError HandlerTimeout InvalidMessage InvalidValue NoRoute NoSpeakers NotFound Overloaded ProtocolError
    QuestionClosed Refused RemoteError ReplayMismatch SendUncertain StaleMove StateError Superseded
    Unavailable UnknownAgent
"""


class Begin(BaseModel):
    pass


class Resume(BaseModel):
    text: str = "resumed"


class Note(BaseModel):
    text: str


class Notes(BaseModel):
    texts: list[str] = []


class Desk(Notes):
    deferred: Deferred | None = None


@dataclass
class Parcel:
    due: date
    sizes: tuple[int, ...]


class Declined(Exception):
    pass


class Peer(Agent):
    scope = "shared"
    state: Desk

    @event
    async def keep(self, message: Note, ctx: Context) -> None:
        self.state.texts.append(message.text)

    @rpc
    async def answer(self, message: Note, ctx: Context) -> Note | Deferred:
        """Answer a note in capitals."""
        if message.text == "refuse":
            raise Refused("not today")
        if message.text == "fail":
            raise KeyError("broken")
        self.state.texts.append(message.text)
        if message.text == "defer":
            self.state.deferred = ctx.defer()
            return self.state.deferred
        if message.text == "agree":
            await ctx.agree()
        if message.text in ("hold", "agree") and not self.id.key.endswith("-quick"):
            await resumed(ctx)
        return Note(text=message.text.upper())

    @event
    async def resume(self, message: Resume, ctx: Context) -> None:
        if self.state.deferred:
            await ctx.reply(self.state.deferred, Note(text="at last"))


class Assistant(LLMAgent):
    """It catches the error that the model's step recorded, and then waits."""

    scope = "shared"

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        try:
            return await super().chat(message, ctx)
        except GuildError as error:
            await ctx.ask_user("Go on?", user_id=self.id.key, timeout=LIFETIME)
            return f"{type(error).__name__}, overloaded: {'overloaded' in str(error)}"


class Waiter(Agent):
    state: Notes

    @event
    async def begin(self, message: Begin, ctx: Context) -> None:
        await CASES[self.id.key](Scene(self.id.key, self.state, ctx), ctx)

    @event
    async def hear(self, message: Note | Failure, ctx: Context) -> None:
        self.state.texts.append(f"heard {message.text}")

    @event
    async def ignore(self, message: Resume, ctx: Context) -> None:
        pass


@dataclass
class Scene:
    case: str
    state: Notes
    ctx: Context

    def note(self, *values):
        self.state.texts.extend(map(str, values))

    async def send(self, text):
        await self.ctx.send(f"peer/{self.case}", Note(text=text))

    async def ask(self, text, suffix="", timeout=LIFETIME, **options):
        to = f"peer/{self.case}{suffix}"
        return (await self.ctx.ask(to, Note(text=text), expect=Note, timeout=timeout, **options)).text

    async def step(self, name, error=None):
        async def work():
            outside.record(self.case, name)
            if error:
                raise error
            return name

        return await self.ctx.step(name, work)


async def resumed(ctx):
    return (await ctx.wait_for(Resume, timeout=LIFETIME)).text


def case(function):
    CASES[function.__name__] = function
    return function


@case
async def ask(scene, ctx):
    scene.note(await scene.ask("first"))
    await scene.send("between")
    scene.note(await scene.ask("hold"))


@case
async def agree(scene, ctx):
    scene.note(await scene.ask("agree", on_agree=lambda: scene.note("agreed")))


@case
async def deferred(scene, ctx):
    scene.note(await scene.ask("defer"))


@case
async def reply_to(scene, ctx):
    await ctx.send("peer/reply_to", Note(text="hold"), reply_to="waiter/reply_to", timeout=LIFETIME)


@case
async def gather(scene, ctx):
    targets = ["peer/gather-quick", "peer/gather"]
    found = await ctx.gather(targets, Note(text="hold"), expect=Note, timeout=LIFETIME)
    scene.note(*sorted(f"{who.key}: {reply.text}" for who, reply in found.replies.items()), found.missing)


@case
async def failed_asks(scene, ctx):
    for text, suffix, timeout in [("refuse", "", LIFETIME), ("fail", "", LIFETIME), ("defer", "-mute", 0.2)]:
        try:
            await scene.ask(text, suffix, timeout)
        except GuildError as error:
            scene.note(type(error).__name__)
    scene.note(await resumed(ctx))


@case
async def sleep(scene, ctx):
    began = ctx.now()
    await ctx.sleep(0.001)
    await scene.send("dozed")
    await ctx.sleep(NAP)
    scene.note(ctx.now() - began >= NAP)


@case
async def wait_for(scene, ctx):
    await ctx.send("waiter/wait_for", Resume(text="early"))
    for text in ("early", "resumed"):
        taken = await ctx.wait_for(Resume, match=lambda each, text=text: each.text == text, timeout=LIFETIME)
        scene.note(taken.text)


@case
async def ask_user(scene, ctx):
    await ctx.tell_user("One moment.", user_id="ask_user")
    scene.note(await ctx.ask_user("Well?", user_id="ask_user", timeout=LIFETIME))


@case
async def flush(scene, ctx):
    scene.note("before")
    await scene.send("flushed")
    await ctx.publish("interest/flush", guild.RawMessage("Deposit", {"amount": 2}))
    await ctx.flush()
    await scene.send("with the wait")
    scene.note(await resumed(ctx))
    await scene.send("after")


@case
async def ids(scene, ctx):
    made = [
        str(ctx.uuid()),
        str(ctx.uuid()),
        ctx.now().isoformat(),
        ctx.idempotency_key("pay"),
        ctx.message_id,
    ]
    first = await ctx.step("remember", lambda: made)
    await resumed(ctx)
    scene.note(first == made)


def pack(case: str, days: int) -> Parcel:
    outside.record(case, "pack")
    return Parcel(date(2030, 1, days), (1, 2))


@case
async def step_results(scene, ctx):
    results = [
        await ctx.step("annotated", pack, scene.case, 1),
        await ctx.step("partial", partial(pack, scene.case), 2),
        await ctx.step("by its class", lambda: Note(text="plain")),
        await ctx.step("by a class of Guild's", lambda: guild.TextPart(text="part")),
        await ctx.step(
            "data", lambda *_: {"a": [1.5, None]}, Note(text="x"), {"b": {1}}, date(2030, 1, 1), 2.0
        ),
    ]
    await resumed(ctx)
    scene.note(*(type(result).__name__ for result in results), results[1], results[2].text, results[4])


@case
async def step_errors(scene, ctx):
    errors = [getattr(guild, name)("why") for name in PLAIN_ERRORS.split()]
    errors += guild.LimitExceeded("max_sends", "Too many."), Declined("card", 402), KeyError("key")
    for number, error in enumerate(errors):
        try:
            await scene.step(f"step {number}", error)
        except Exception as caught:
            if (type(caught), str(caught)) != (type(error), str(error)):
                scene.note(f"{error!r} came back as {caught!r}")
        else:
            scene.note(f"{error!r} was not raised")
    scene.note(await resumed(ctx))


@case
async def branches(scene, ctx):
    async def slow():
        scene.note(await scene.ask("hold"))
        await scene.step("after the ask")

    async def quick():
        await scene.step("one")
        scene.note(await scene.ask("two", "-quick"))
        await ctx.send("peer/branches-quick", Note(text="three"))
        await scene.step("four")

    await asyncio.gather(slow(), quick())


async def first_of(*calls):
    done, losers = await asyncio.wait(map(asyncio.ensure_future, calls), return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    return done.pop().result()


@case
async def open_race(scene, ctx):
    scene.note(await first_of(ctx.sleep(LIFETIME), resumed(ctx)))


@case
async def won_race(scene, ctx):
    scene.note(await first_of(resumed(ctx), scene.ask("winner"), ctx.sleep(LIFETIME)))
    scene.note(await resumed(ctx))


@case
async def retry(scene, ctx):
    await scene.step("reserve")
    try:
        await scene.step("connect", ConnectionError() if ctx.attempt == 1 else None)
        scene.note(await resumed(ctx), ctx.attempt)
    finally:
        await scene.send("release")
        await scene.step("unlock")


@case
async def clean_up(scene, ctx):
    try:
        await scene.step("connect", ConnectionError() if ctx.attempt == 1 else None)
    finally:
        await scene.send("release")
        scene.note(await resumed(ctx))
    scene.note(ctx.attempt)


@case
async def model_error(scene, ctx):
    request = ChatRequest(user_id=scene.case, text="hi")
    scene.note(await ctx.ask(f"assistant/{scene.case}", request, timeout=LIFETIME))


CASES["model_tool"] = model_error


@case
async def step_cut_off(scene, ctx):
    async def hang():
        outside.record("hanging", "began")
        while not outside.is_mended():  # noqa: ASYNC110 (another process mends it)
            await asyncio.sleep(0.01)
        outside.record(scene.case, "hang")
        return "answered"

    await ctx.send("waiter/step_cut_off", Note(text="queued behind"))
    await scene.step("before")
    await scene.send("before")
    scene.note(await ctx.step("hang", hang))
