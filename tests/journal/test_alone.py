"""The journal by itself, with no run, no worker and no Redis."""

import asyncio
import contextvars

import pytest
import uvloop

from guild.journal import activity
from guild.journal.entries import Entry
from guild.journal.journal import Journal


class Bench:
    """Runs a handler whose only call is `call(name)`, and keeps its journal in a dict."""

    def __init__(self, stored=None):
        self.stored, self.mismatch, self.waits = dict(stored or {}), None, None

    def start(self, handler):
        watched = activity.Activity(asyncio.get_running_loop())

        async def run():
            activity.current.set(watched)
            self.journal = Journal(self, watched, None, 0)
            self.journal.restore(self.stored)
            try:
                return await handler(self.call)
            finally:
                self.journal.close()
                watched.unwatch()

        self.task = watched.root = asyncio.create_task(run(), context=contextvars.Context())
        return self.task

    async def call(self, name):
        journal = self.journal
        call = Entry(-1, "ask", name, "", asyncio.current_task() is self.task)
        if (entry := journal.claim(call)) is None:
            await journal.until_replayed(call)
            entry, call.slot = call, journal.next_slot
            journal.next_slot += 1
            journal.add(entry)
            fields = journal.take_unsaved().items()
            self.stored |= {key: value.encode() if isinstance(value, str) else value for key, value in fields}
        return (await journal.outcome(entry)).body.decode()

    def answer(self, name, at_ms=0):
        (slot,) = [slot for slot, entry in self.journal.entries.items() if entry.target == name]
        self.stored[f"o{slot}"] = value = f"{at_ms} str {name}".encode()
        self.journal.hear(f"o{slot}", value)

    async def until_waiting(self):
        async with asyncio.timeout(5):
            while self.waits is None and not self.task.done():  # noqa: ASYNC110
                await asyncio.sleep(0)
        waits, self.waits = self.waits, None
        return waits

    async def crash(self):
        self.task.cancel()
        await asyncio.wait([self.task])
        return Bench(self.stored)

    def start_waiting(self, entries, *, only_for_these):
        self.waits, self.only_for_these = sorted(entry.target for entry in entries), only_for_these

    def diverged(self, mismatch):
        self.mismatch = mismatch
        self.task.cancel()

    def acquire_slot(self):
        return True

    def now_ms(self):
        return 0

    def stop_waiting(self):
        pass

    def check_alive(self):
        pass


def race(winners, turns=0):
    """`deep` has to pass through this many turns of the loop before it counts."""

    async def handler(call):
        async def deep():
            await call("deep")
            for _ in range(turns):
                await asyncio.sleep(0)
            return "deep"

        tasks = [asyncio.create_task(deep()), asyncio.create_task(call("flat"))]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.result() for task in done])
        await asyncio.wait(tasks)
        await call("end")

    return handler


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("turns", [0, 1, 500])
def test_a_result_is_worked_through_before_the_next_is_given(run, turns):
    async def main():
        winners, first = [], Bench()
        first.start(race(winners, turns))
        assert await first.until_waiting() == ["deep", "flat"]
        first.answer("flat", at_ms=2)
        first.answer("deep", at_ms=1)
        assert await first.until_waiting() == ["end"]
        second = await first.crash()
        second.start(race(winners, turns))
        assert await second.until_waiting() == ["end"]
        await second.crash()
        assert winners == [["deep"], ["deep"]]

    run(main())


async def test_the_recorded_order_beats_the_times():
    winners, first = [], Bench()
    first.start(race(winners))
    await first.until_waiting()
    first.answer("flat", at_ms=9)
    await first.until_waiting()
    first.answer("deep", at_ms=1)
    await first.until_waiting()
    second = await first.crash()
    second.start(race(winners))
    await second.until_waiting()
    await second.crash()
    assert winners == [["flat"], ["flat"]]


async def test_a_branch_that_has_gone_is_a_mismatch_at_once_and_writes_nothing():
    first = Bench()
    first.start(race([]))
    await first.until_waiting()
    second = await first.crash()
    await asyncio.wait(
        [second.start(lambda call: asyncio.wait([asyncio.create_task(call("flat"))]))], timeout=5
    )
    assert "made no call where it had called ask(deep)" in str(second.mismatch)
    assert second.stored == first.stored


async def test_a_replay_waits_for_a_branch_that_is_held_up_by_something_else():
    gate, seen = asyncio.Event(), []

    async def handler(call):
        async def slow():
            await gate.wait()
            seen.append(await call("slow"))

        async def quick():
            seen.append(await call("quick"))

        await asyncio.gather(slow(), quick())
        await call("end")

    first = Bench()
    gate.set()
    first.start(handler)
    await first.until_waiting()
    first.answer("slow", at_ms=1)
    first.answer("quick", at_ms=2)
    await first.until_waiting()
    second = await first.crash()
    gate.clear()
    second.start(handler)
    for _ in range(1000):
        await asyncio.sleep(0)
    gate.set()
    assert await second.until_waiting() == ["end"]
    await second.crash()
    assert (seen, second.mismatch) == (["slow", "quick"] * 2, None)


async def in_a_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call("a"))


async def with_a_timeout(call):
    async with asyncio.timeout(3600):
        await call("a")


async def beside_a_future(call):
    others = [asyncio.create_task(call("a")), asyncio.get_running_loop().create_future()]
    await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)


async def beside_an_event(call):
    branch = asyncio.create_task(call("a"))
    await asyncio.Event().wait()
    await branch


@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        (lambda call: call("a"), True),
        (lambda call: asyncio.gather(asyncio.gather(call("a")), call("b")), True),
        (lambda call: asyncio.wait([asyncio.create_task(call("a"))]), True),
        (in_a_group, True),
        (with_a_timeout, False),
        (lambda call: asyncio.gather(call("a"), asyncio.sleep(3600)), False),
        (lambda call: asyncio.gather(call("a"), asyncio.Event().wait()), False),
        (beside_a_future, False),
        (beside_an_event, False),
    ],
)
async def test_it_knows_whether_only_the_journal_can_move_a_handler_on(handler, expected):
    bench = Bench()
    bench.start(handler)
    await bench.until_waiting()
    watched = "call_soon" in vars(asyncio.get_running_loop())
    await bench.crash()
    assert (bench.only_for_these, watched) == (expected, not expected)
    assert not vars(asyncio.get_running_loop()).keys() & {"call_soon", "call_later", "call_at"}


async def test_a_wrapper_that_the_application_put_on_the_loop_goes_on_working(monkeypatch):
    loop, calls = asyncio.get_running_loop(), []
    plain = loop.call_soon

    def counting(callback, *args, context=None):
        calls.append((callback, args))
        return plain(callback, *args, context=context)

    monkeypatch.setattr(loop, "call_soon", counting)
    bench = Bench()
    bench.start(with_a_timeout)
    await bench.until_waiting()
    loop.call_soon(str, "unchanged")
    await bench.crash()
    assert (str, ("unchanged",)) in calls
    assert loop.call_soon is counting


def test_what_a_later_release_adds_to_an_entry_is_written_back():
    (fields := Entry(3, "ask", "a", "", True).to_fields())["x3"] = '{"priority":7}'
    entry = Entry.from_fields(fields["e3"].encode(), fields["x3"].encode())
    assert entry.to_fields() == fields
