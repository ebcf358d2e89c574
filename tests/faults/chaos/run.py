"""One run: start everything, trade while the faults strike, let it all finish, and check."""

import asyncio
import shutil
import tempfile
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic

import redis

from guild import Guild
from tests.faults.chaos.accounts import Books, Enquiry
from tests.faults.chaos.evidence import keep_evidence, kind_of
from tests.faults.chaos.faults import schedule
from tests.faults.chaos.model import Model
from tests.faults.chaos.plan import Plan
from tests.faults.chaos.stage import CLIENT, WORKERS, Stage
from tests.faults.chaos.tellers import Tellers

_STALL_SECONDS = 60

# The kinds of key that an idle guild may hold with no expiry.
_LASTING = {"meta", "directory", "heartbeats", "workers", "leases", "handled", "counts", "signals", "news"}
_LASTING |= {"inbox", "state", "cancelled", "outbox", "outboxes", "marks"}

_SURVEY = """#!lua flags=no-writes,allow-cross-slot-keys
local found = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
  if redis.call('PTTL', key) == -1 then
    table.insert(found, { key, string.find(key, '}:%a+box:') and redis.call('XLEN', key) or 0 })
  end
end
return found
"""


@dataclass
class Report:
    plan: Plan
    folder: Path
    """The logs, and what Redis held at the end. It is kept only if there are problems."""
    problems: list[str] = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    troubles: Counter = field(default_factory=Counter)
    """The errors that clients got, and repeated their calls for."""
    seen: Counter = field(default_factory=Counter)
    """What the handlers counted in `Books.seen`."""
    seconds: float = 0
    messages: int = 0
    lost_orders: int = 0

    def __str__(self):
        title = f"seed {self.plan.seed}, {self.plan.topology}, {self.seconds:.0f} s"
        if not self.problems:
            lost = f", {self.lost_orders} whole orders lost in failovers" if self.lost_orders else ""
            return f"{title}: passed with {self.faults.total()} faults and {self.messages:,} messages{lost}"
        shown = "".join(f"\n  {problem}" for problem in self.problems[:20])
        return f"{title}: FAILED with {len(self.problems)} problems. The logs are in {self.folder}{shown}"


async def run(plan):
    report = Report(plan, Path(tempfile.mkdtemp(prefix=f"guild-chaos-{plan.seed}-")))
    started = monotonic()
    with Stage(plan, report.folder) as stage:
        stage.problems = report.problems
        try:
            stage.open()
            async with Guild.connect(stage.file, stage.url(CLIENT)) as guild:
                await asyncio.gather(*map(stage.start, WORKERS))
                await _Run(stage, guild, report).play()
        except* Exception as failures:
            report.problems += map(_describe, _leaves(failures))
            (report.folder / "run.log").write_text("".join(traceback.format_exception(failures)))
        stage.dismiss_all()
        if report.problems:
            keep_evidence(stage, report.folder)
    report.seconds = monotonic() - started
    if not report.problems:
        shutil.rmtree(report.folder)
    return report


class _Failed(Exception):
    """Ends a run that cannot pass any more, while the cause is still at the end of the logs."""


def _leaves(error):
    if isinstance(error, ExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]


def _describe(error):
    if isinstance(error, _Failed):
        return str(error)
    return f"run: {error!r} {' '.join(getattr(error, '__notes__', ()))}"


class _Run:
    def __init__(self, stage, guild, report):
        self._plan, self._stage, self._guild, self._report = report.plan, stage, guild, report
        self._model = Model()
        self._tellers = Tellers(self._plan, stage, guild, self._model)
        self._report.troubles = self._tellers.troubles
        self._schedule = schedule(self._plan)
        self._aimed = 0

    async def play(self):
        # Every commit names the key of cancels, and none starts during a slot move unless all its keys exist.
        await self._guild.cancel((await self._guild.publish("unheard", Enquiry())).conversation_id)
        async with asyncio.TaskGroup() as tasks:
            watchdogs = [
                tasks.create_task(self._watch_for_a_stall()),
                tasks.create_task(self._watch_for_harm()),
            ]
            tellers = [tasks.create_task(self._tellers.serve(n)) for n in range(self._plan.accounts)]
            while self._report.faults.total() < self._plan.faults:
                await self._strike()
            await self._placed(self._plan.messages)
            self._tellers.closing = True
            await asyncio.wait(tellers)
            watchdogs[0].cancel()
            await self._finish()
            watchdogs[1].cancel()
        await self._check()

    async def _watch_for_a_stall(self):
        while True:
            before = self._model.messages
            await asyncio.sleep(_STALL_SECONDS)
            if self._model.messages == before:
                raise _Failed(f"stuck: no order was accepted for {_STALL_SECONDS} s")

    async def _watch_for_harm(self):
        stage = self._stage
        while True:
            await asyncio.sleep(1)
            if stage.problems or not all(stage.workers[seat].alive for seat in stage.serving):
                raise _Failed(f"stopped at {datetime.now(UTC):%T}, for what a worker did")
            with suppress(redis.RedisError):
                waiting = await stage.in_each_shard(lambda keys: ("HVALS", keys.waiting))
                if parked := [each for each in waiting if '"mismatch"' in each]:
                    raise _Failed(f"parked: {parked[0]}")
                if letters := await stage.in_each_shard(
                    lambda keys: ("XRANGE", keys.dead, "-", "+", "COUNT", 1)
                ):
                    raise _Failed(f"dead: {letters[0]}")

    async def _placed(self, messages):
        while self._model.messages < messages:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def _strike(self):
        """Spread the faults over the messages, so that a slow machine has none that pass unharmed."""
        plan, locks = self._plan, defaultdict(asyncio.Lock)
        chance = plan.chance(f"pauses after {self._aimed}")
        async with asyncio.TaskGroup() as strikes:
            for number in range(self._report.faults.total(), plan.faults):
                fault, seat = next(self._schedule)
                await asyncio.gather(
                    self._placed(plan.messages * number // plan.faults),
                    asyncio.sleep(plan.gap * chance.uniform(0, 2)),
                )
                strikes.create_task(self._inflict(fault, seat, locks[fault.part, seat]))

    async def _inflict(self, fault, seat, lock):
        self._aimed += 1
        chance = self._plan.chance(f"fault {self._aimed}")
        async with lock:
            if fault.part == "redis":
                self._stage.aim = self._plan.chance(f"aim {self._aimed}").choice(self._stage.shards)
            self._log(f"begins: {fault.name}, {seat}, at shard {self._stage.aim.shard}")
            try:
                struck = await fault.strike(self._stage, seat, chance) is not False
            except Exception as error:
                error.add_note(f"in: {fault.name}, {seat}")
                raise
            self._log(f"{'ends' if struck else 'missed'}: {fault.name}, {seat}")
        self._report.faults[fault.name] += struck

    def _log(self, line):
        with (self._report.folder / "faults.log").open("a") as log:
            print(datetime.now(UTC).isoformat(), line, file=log)

    async def _finish(self):
        """Wait until no message or timer is left, or until nothing has been handled for long."""
        moved_at, before = monotonic(), None
        while monotonic() - moved_at < _STALL_SECONDS:
            keys, handled = await self._lasting_keys(), await self._stage.handled()
            # Shards are surveyed one by one, so the count must stand still too.
            if handled != before:
                moved_at, before = monotonic(), handled
            elif "timers" not in map(kind_of, keys) and not any(keys.values()):
                await self._guild.wait_idle()
                return
            await asyncio.sleep(0.1)
        left = {key: length for key, length in keys.items() if length}
        waiting = await self._stage.in_each_shard(lambda keys: ("HVALS", keys.waiting))
        self._report.problems.append(f"stuck: these hold messages: {left}, and these wait: {waiting[:3]}")

    async def _check(self):
        report, guild = self._report, self._guild
        names = [f"{agent}/{n}" for agent in ("account", "savings") for n in range(self._plan.accounts)]
        books = {name: Books(**await guild.state(name) or {}) for name in names}
        report.messages, report.lost_orders = await self._stage.handled(), len(self._model.lost(books))
        report.seen = sum((Counter(each.seen) for each in books.values()), Counter())
        report.problems += self._model.audit(books, report.messages)
        report.problems += [f"dead: {letter}" for letter in await guild.dead_letters(limit=5)]
        for key in await self._lasting_keys():
            if (
                not key.startswith(tuple(keys.prefix for keys in self._stage.shards))
                or kind_of(key) not in _LASTING
            ):
                report.problems.append(f"leak: {key}")

    async def _lasting_keys(self):
        """The keys with no expiry at one moment, each with its backlog."""
        return dict(await self._stage.in_each_shard(lambda _: ("EVAL", _SURVEY, 0)))
