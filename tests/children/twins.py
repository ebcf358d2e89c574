"""`Twin` does what typescript/test/agents/twin.mjs does. The other agents are what both of them talk to."""

import asyncio
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, create_model

from guild import (
    Agent,
    AskTimeout,
    BaseAgentProps,
    ChatRequest,
    Deferred,
    GuildError,
    RawMessage,
    Refused,
    Retry,
    StepTimeout,
    event,
    every,
    message_handler,
    query,
    rpc,
)


def messages(names):
    return [create_model(name, __module__=__name__) for name in names.split()]


Peek, Flaky, Steps, Dawdle, Withdraw, Collect = messages("Peek Flaky Steps Dawdle Withdraw Collect")
Approve, Changed, Resumable, Request, Release = messages("Approve Changed Resumable Request Release")
Spread, Seen, Quote, Facts, Escalate, Pass, Hold = messages("Spread Seen Quote Facts Escalate Pass Hold")
Agree, Watch, Ordered, Retried, Slow, Stuck, Only = messages("Agree Watch Ordered Retried Slow Stuck Only")
Work, Nested, Go, Open = messages("Work Nested Go Open")
Add = create_model("Add", n=int)
Paid = create_model("Paid", order=int)
Price = create_model("Price", amount=int)
Note = create_model("Note", value=Any)
Race = create_model("Race", keys=list[str])
Spoil = create_model("Spoil", refuse=bool)
Book = create_model("Book", fail=bool)
Survey = create_model("Survey", to=list[str])
Try = create_model("Try", to=str, type=str, payload=dict)


class Declined(Exception):
    code = 402


class Props(BaseAgentProps):
    marks: str
    version: str = ""


class State(BaseModel):
    seen: list[Any] = []
    open: Deferred | str | None = None


def note(ctx, value):
    return ctx.send("notes", Note(value=value))


def gate(ctx, key):
    return ctx.ask(f"gate/{key}", Pass(), timeout="1h")


def go(ctx):
    return ctx.wait_for(Go, timeout="1h")


def even(number):
    if number % 2:
        raise ValueError("it must be even")
    return number


class Twin(Agent):
    props: Props
    state: State
    signals = [Go, Paid]

    def mark(self, line):
        with open(self.props.marks, "a") as file:
            print(line, file=file)
        return self.marks().count(line)

    def marks(self):
        return Path(self.props.marks).read_text().splitlines()

    def fail_until(self, line, times, error):
        if self.mark(line) < times:
            raise error
        return "through"

    @contextmanager
    def marking_a_stop(self):
        try:
            yield
        except asyncio.CancelledError:
            self.mark("unwound")
            raise

    async def slowly(self):
        self.mark("began")
        try:
            await asyncio.sleep(60)
        finally:
            self.mark("stopped")

    @query
    async def peek(self, message: Peek, ctx):
        return self.state.seen

    @event
    async def add(self, message: Add, ctx):
        self.state.seen.append(message.n)
        await note(ctx, message.n)

    @event
    async def flaky(self, message: Flaky, ctx):
        await ctx.step("steady", self.mark, "steady")
        await ctx.step("flaky", self.fail_until, "flaky", 3, Declined("not yet"))
        await note(ctx, ctx.attempt)

    @event
    async def steps(self, message: Steps, ctx):
        self.state.seen.append("before")
        facts = [str(ctx.uuid()), ctx.idempotency_key("charge"), ctx.now().timestamp()]
        first = await ctx.step("charge", lambda: [self.mark("charge"), facts])
        try:
            await ctx.step("decline", self.fail_until, "decline", 9, Declined("no funds"))
        except Exception as error:
            caught = [isinstance(error, Declined), str(error), error.code]
        await note(ctx, "waiting")
        await go(ctx)
        await note(ctx, [first[0], first[1] == facts, caught])

    @event
    async def race(self, message: Race, ctx):
        order = []

        async def branch(key):
            await gate(ctx, key)
            order.append(key)
            await ctx.step(f"after {key}", self.mark, key)
            order.append(key.upper())
            return key

        branches = [asyncio.create_task(branch(key)) for key in message.keys]
        (first,), _ = await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
        seen = {"winner": first.result(), "all": await asyncio.gather(*branches), "order": order}
        await note(ctx, seen)
        await go(ctx)
        await note(ctx, seen)

    @event
    async def dawdle(self, message: Dawdle, ctx):
        passing = asyncio.create_task(gate(ctx, "a"))
        await asyncio.sleep(0.05)
        await ctx.step("late", self.mark, "late")
        with self.marking_a_stop():
            await passing
        await note(ctx, "waiting")
        await go(ctx)
        await note(ctx, "done")

    @event
    async def withdraw(self, message: Withdraw, ctx):
        question = asyncio.create_task(ctx.ask_user("Well?", user_id="ann"))
        await gate(ctx, "a")
        question.cancel()
        await note(ctx, "withdrawn")
        await go(ctx)
        await note(ctx, "done")

    @event
    async def collect(self, message: Collect, ctx):
        paid = await ctx.wait_for(Paid, match=lambda each: each.order == 2, timeout="1h")
        either = await ctx.wait_for((Paid, Go), timeout="1h")
        await ctx.sleep("1d")
        await ctx.sleep_until(ctx.now() + timedelta(days=1))
        try:
            await go(ctx)
        except AskTimeout:
            await note(ctx, [paid.order, type(either).__name__, True])

    @event
    async def approve(self, message: Approve, ctx):
        number = await ctx.ask_user("How many?", user_id="ann", expect=Annotated[int, AfterValidator(even)])
        first = await ctx.ask_anyone("Who?", ["bob", "eve"])
        await note(ctx, [number, first.value, first.user_id])

    @event
    async def changed(self, message: Changed, ctx):
        if self.props.version == "patched" and ctx.patched("audit"):
            await ctx.step("audit", lambda: 0)
        await ctx.step("other" if self.props.version == "broken" else "first", self.mark, "first")
        await note(ctx, "waiting")
        await go(ctx)
        await note(ctx, "done")

    @event
    async def resumable(self, message: Resumable, ctx):
        self.state.seen.append("start")
        await ctx.step("steady", self.mark, "steady")
        await ctx.step("once", self.fail_until, "once", 2, Refused("not now"))
        self.state.seen.append("end")

    @event
    async def request(self, message: Request, ctx):
        self.state.open = await ctx.send(f"{self.id}-other", Quote(), reply_to=self.id)

    @event
    async def price(self, message: Price, ctx):
        await note(ctx, [message.amount, ctx.in_reply_to == self.state.open])

    @event
    async def release(self, message: Release, ctx):
        await ctx.reply(self.state.open, "released")

    @event
    async def spread(self, message: Spread, ctx):
        await ctx.send("notes", Note(value="later"), delay="1h")
        await ctx.publish("news", Note(value="published"))
        await ctx.emit(Note(value="emitted"))
        ctx.delete_self()

    @rpc
    async def seen(self, message: Seen, ctx):
        return self.state.seen

    @rpc
    async def quote(self, message: Quote, ctx) -> Price:
        """What it costs."""
        return Price(amount=12)

    @rpc
    async def facts(self, message: Facts, ctx):
        sender = ctx.sender and str(ctx.sender)
        return [str(self.id), sender, ctx.user_id, ctx.attempt, ctx.message_id == ctx.conversation_id]

    @rpc
    async def spoil(self, message: Spoil, ctx):
        self.state.seen.append("spoilt")
        await note(ctx, "spoilt")
        raise Refused("no thanks") if message.refuse else Declined("no funds")

    @rpc
    async def attempt(self, message: Try, ctx):
        try:
            return await ctx.ask(message.to, RawMessage(message.type, message.payload), timeout="1m")
        except GuildError as error:
            return [type(error).__name__, getattr(error, "error_type", "")]

    @rpc
    async def escalate(self, message: Escalate, ctx):
        await ctx.ask(f"{self.id}-other", Spoil(refuse=True))

    @rpc
    async def hand_on(self, message: Pass, ctx):
        return await ctx.forward(f"{self.id}-other", Quote())

    @rpc
    async def hold(self, message: Hold, ctx):
        self.state.open = ctx.defer()

    @rpc
    async def survey(self, message: Survey, ctx):
        found = await ctx.gather(message.to, Pass(), timeout="1m")
        replies = {str(target): answer for target, answer in found.replies.items()}
        return [replies, list(map(str, found.errors)), list(map(str, found.missing))]

    @rpc
    async def agree(self, message: Agree, ctx):
        await ctx.agree()
        return await gate(ctx, "a")

    @rpc
    async def watch(self, message: Watch, ctx):
        heard = []
        heard.append(await ctx.ask(f"{self.id}-other", Agree(), on_agree=lambda: heard.append("agreed")))
        return heard

    @rpc
    async def ordered(self, message: Ordered, ctx):
        await note(ctx, 1)
        await ctx.ask("notes", Note(value=2))
        await note(ctx, 3)

    @rpc
    async def retried(self, message: Retried, ctx):
        arguments = "retried", 3, Declined("not yet")
        return await ctx.step(
            "retried", self.fail_until, *arguments, retry=Retry(3, delay="1ms"), limit="bank"
        )

    @rpc
    async def slow(self, message: Slow, ctx):
        try:
            await ctx.step("slow", self.slowly, timeout="200ms")
        except StepTimeout:
            return "StepTimeout"

    @rpc(timeout="200ms")
    async def stuck(self, message: Stuck, ctx):
        await self.slowly()

    @rpc(busy="reject")
    async def only(self, message: Only, ctx):
        return await gate(ctx, "a")

    @rpc
    async def work(self, message: Work, ctx):
        self.mark(ctx.conversation_id)
        await ctx.step("work", self.slowly)

    @rpc
    async def nested(self, message: Nested, ctx):
        await ctx.step("nested", note, ctx, "from a step")

    @rpc
    async def book(self, message: Book, ctx):
        async def hotel():
            self.mark("began")
            while "finish" not in self.marks():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            self.mark("booked")

        await ctx.compensate("notes", Note(value="undo flight"))
        await ctx.compensate("notes", Note(value="undo hotel"))
        if message.fail:
            raise Refused("no car")
        self.mark(ctx.conversation_id)
        with self.marking_a_stop():
            await ctx.step("hotel", hotel)

    @rpc
    async def chat(self, message: ChatRequest, ctx):
        await ctx.stream("one ")
        await ctx.step("model", ctx.stream, "two ")
        await ctx.tell_user("aside")
        return f"{message.text}, {await ctx.ask_user('Name?')}"

    @every("30d")
    async def tick(self, ctx):
        await note(ctx, "tick")


class Notes(Agent):
    state: State

    @message_handler
    async def note(self, message: Note, ctx):
        self.state.seen.append(message.value)


class Gate(Agent):
    """It answers `Pass` with its key, once it has been opened."""

    signals = [Open]

    @rpc
    async def wait(self, message: Pass, ctx):
        await ctx.wait_for(Open, timeout="1d")
        return self.id.key
