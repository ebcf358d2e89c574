"""One run: place the orders while workers are killed, back up halfway, and audit the guild and its copy."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from ruamel.yaml import YAML

from guild import AskTimeout, Guild, RawMessage
from guild.admin.backup import back_up, restore_from
from guild.streams.backup.file import open_backup
from tests.faults.chaos.evidence import keep_evidence
from tests.faults.chaos.faults import kill_worker
from tests.faults.chaos.stage import CLIENT, WORKERS, Stage
from tests.faults.orders.audit import audit, peaks
from tests.faults.orders.bank import LIMITED, read_ledger
from tests.faults.orders.plan import Plan, item_of
from tests.support.ports import Port
from tests.support.processes import ROOT, environment
from tests.support.scripted import leftovers
from tests.support.servers import RedisServer
from tests.support.waiting import eventually

_STALL_SECONDS = 60


@dataclass
class Outcome:
    """Of the guild, or of its copy."""

    problems: list[str] = field(default_factory=list)
    endings: Counter = field(default_factory=Counter)
    figures: dict[str, object] = field(default_factory=dict)


@dataclass
class Report:
    plan: Plan
    folder: Path
    """The logs, the ledgers and what Redis held at the end. It is kept only if there are problems."""
    original: Outcome = field(default_factory=Outcome)
    copy: Outcome = field(default_factory=Outcome)

    @property
    def problems(self):
        return self.original.problems + [f"on the copy, {each}" for each in self.copy.problems]

    def __str__(self):
        lines = []
        for title, outcome in (("The guild", self.original), ("Its restored copy", self.copy)):
            lines += ["", title] if outcome.figures else []
            lines += [f"{value:>9,} {name}" for name, value in outcome.figures.items()]
            lines += [f"{count:>9,}   {ending}" for ending, count in outcome.endings.most_common()]
        if not self.problems:
            return "\n".join([*lines, "", f"Passed with seed {self.plan.seed}"])
        failed = f"FAILED with seed {self.plan.seed} and {len(self.problems)} problems. See {self.folder}"
        return "\n".join([*lines, "", *self.problems[:20], failed])


class Shop(Stage):
    """A server, the bank and the workers of `config/orders.yaml`, with times that suit a test."""

    def __init__(self, plan, folder):
        folder.mkdir()
        super().__init__(plan, folder)
        self.ledger = folder / "ledger.jsonl"
        self.ledger.touch()

    def open(self):
        plan, self._port = self.plan, Port()
        self.callback(self._port.release)
        client = f"tests.faults.orders.clients.{'CarelessClient' if plan.careless else 'Client'}"
        resource, excess = (
            {"factory": client, "properties": {"port": self._port.number}},
            1 + 9 * plan.careless,
        )
        guild = YAML(typ="safe").load(ROOT / "config/orders.yaml") | {
            "id": "chaos",
            "shards": plan.shards,
            "import_paths": [str(ROOT / "agents")],
            "resources": {"bank": resource, "warehouse": resource},
            "limits": {
                "bank": {
                    "rate": f"{plan.rate * excess}/{plan.period}s",
                    "concurrency": plan.concurrency * excess,
                }
            },
            # The lease is not very short, since a live worker that lost it could pass the limit.
            "settings": {"lease": 2, "max_crashes": 1000, "max_loaded_waiting": 10},
        }
        retry = {"attempts": 8, "delay": "20ms", "max_delay": "200ms"}
        guild["agents"][0]["properties"] = {
            "retry": retry,
            "undo_retry": retry,
            "call_timeout": 2,
            "settle_within": plan.settle_within,
        }
        self.file.write_text(json.dumps(guild))
        self.servers = self.enter_context(RedisServer())
        self.callback(self.dismiss_all)

    def is_expected(self, line):
        """An order may fail, and the audit says whether it should have. Nothing else may."""
        return line["event"] in ("Handler failed", "Gave up on a message") and line["type"] == "Place"

    @asynccontextmanager
    async def trading(self, seats):
        """Gives a client. The bank starts once the guild exists, and before any worker can call it."""
        url = self.url(CLIENT)
        async with Guild.connect(self.file, url) as guild:
            arguments = "tests.faults.orders.bank", self.plan.seed, self._port.number, self.ledger, url
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            bank = await asyncio.create_subprocess_exec(
                sys.executable, "-m", *map(str, arguments), env=environment(), **pipes
            )
            try:
                assert await bank.stdout.readline(), "The bank did not start."
                await asyncio.gather(*map(self.start, seats))
                async with asyncio.TaskGroup() as tasks:
                    watchdog = tasks.create_task(self._watch_for_harm())
                    yield guild
                    watchdog.cancel()
            except* Exception as failures:
                self.problems.append(f"run: {failures!r}")
            finally:
                with suppress(ProcessLookupError):
                    bank.kill()
                await bank.wait()
        self.dismiss_all()
        if self.problems:
            keep_evidence(self, self.ledger.parent)

    async def _watch_for_harm(self):
        """End a run that cannot pass any more."""
        while True:
            before = self.ledger.stat().st_size
            for _ in range(_STALL_SECONDS):
                await asyncio.sleep(1)
                assert not self.problems and all(self.workers[seat].alive for seat in self.serving), "stopped"
            assert self.ledger.stat().st_size > before, f"stuck: the bank got no call for {_STALL_SECONDS} s"

    async def close_the_books(self, guild, orders, cancelled, outcome):
        """Wait until only timers are left, which the schedule and `state_ttl` always have, and audit."""

        async def finished():
            return await asyncio.to_thread(leftovers, self.url(CLIENT)) <= {"timers", "timer-data"}

        # A scan is no snapshot, so a message may slip past the first.
        for _ in range(2):
            await eventually(finished, 10 * _STALL_SECONDS, interval=0.5)
            await guild.wait_idle()
        orders = {*orders, *[each.key async for each in guild.instances("order")]}
        histories = {
            order: (await guild.state(f"order/{order}") or {}).get("history", []) for order in orders
        }
        items = set(map(item_of, range(self.plan.orders)))
        sold = {item: await guild.ask("sales", RawMessage("Sold", {"item": item})) for item in items}
        ledger = read_ledger(self.ledger)
        problems, outcome.endings = audit(self.plan, ledger, histories, cancelled, sold)
        self.problems += problems
        calls = [row for row in ledger if row["what"] in LIMITED]
        rate, concurrency = peaks(self.plan, ledger)
        outcome.figures |= {
            "charges and refunds called": len(calls),
            "of them failed or hung": sum(bool(row["trouble"]) for row in calls),
            f"at most in {self.plan.period} s, of {self.plan.rate} allowed": rate,
            f"at most at once, of {self.plan.concurrency} allowed": concurrency,
            "orders": outcome.endings.total(),
        }


async def run(plan):
    report = Report(plan, Path(tempfile.mkdtemp(prefix=f"guild-orders-{plan.seed}-")))
    with Shop(plan, report.folder / "original") as shop:
        shop.problems, started = report.original.problems, monotonic()
        shop.open()
        async with shop.trading(WORKERS) as guild:
            day = _Day(shop, guild, report.folder / "backup")
            await day.play()
            report.original.figures |= {"seconds": round(monotonic() - started), "workers killed": day.kills}
            await shop.close_the_books(guild, day.placed, day.cancelled, report.original)
    if plan.backup and not report.problems:
        await _finish_on_a_copy(day, read_ledger(shop.ledger), report)
    if not report.problems:
        shutil.rmtree(report.folder)
    return report


async def _finish_on_a_copy(day, ledger, report):
    """The copy gets a bank of its own, with the ledger as it stood while the backup had the guild paused."""
    with open_backup(day.backup) as backup:
        ledger = [row for row in ledger if int(row["at"] * 1000) <= backup.taken_ms]
    with Shop(report.plan, report.folder / "copy") as shop:
        shop.problems = report.copy.problems
        shop.open()
        shop.ledger.write_text("".join(json.dumps(row) + "\n" for row in ledger))
        await restore_from(day.backup, shop.url(CLIENT))
        unfinished = len(await shop.call("KEYS", "*:journal:*"))
        report.copy.figures["handlers were under way in the backup"] = unfinished
        async with shop.trading(WORKERS[:2]) as guild:
            assert unfinished, "The backup was not taken under load."
            await shop.close_the_books(guild, day.placed_in_backup, day.cancelled_in_backup, report.copy)


class _Day:
    """The customers, the kills and the backup. The last two are spread over the orders, not over time."""

    def __init__(self, shop, guild, backup):
        self._plan, self._shop, self._guild, self.backup = shop.plan, shop, guild, backup
        self._numbers = map(str, range(self._plan.orders))
        self.placed, self.cancelled = set(), set()
        self.placed_in_backup, self.cancelled_in_backup = set(), set()
        """The orders that the backup must have, and the cancels that it may have."""
        self._reached = defaultdict(asyncio.Event)
        self.kills = 0

    async def play(self):
        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(self._watch_the_ledger())
            customers = [tasks.create_task(self._shop_around()) for _ in range(self._plan.customers)]
            tasks.create_task(self._kill())
            if self._plan.backup:
                tasks.create_task(self._back_up())
            await asyncio.wait(customers)
            watcher.cancel()

    async def _shop_around(self):
        for order in self._numbers:
            place = RawMessage("Place", {"item": item_of(order), "cents": 100})
            receipt = await self._guild.send(f"order/{order}", place)
            self.placed.add(order)
            self._reached[order, "place"].set()
            async with asyncio.TaskGroup() as tasks:
                if moment := self._plan.cancel_of(order):
                    cancel = tasks.create_task(self._cancel(order, receipt, *moment))
                await self._follow(order)
                if moment and not self._reached[order, moment[0]].is_set():
                    cancel.cancel()

    async def _cancel(self, order, receipt, call, seconds):
        await self._reached[order, call].wait()
        await asyncio.sleep(seconds)
        self.cancelled.add(order)
        await self._guild.cancel(receipt.conversation_id)

    async def _watch_the_ledger(self):
        with self._shop.ledger.open() as ledger:
            rest = ""
            while True:
                *lines, rest = (rest + ledger.read()).split("\n")
                for row in map(json.loads, lines):
                    self._reached[row["order"], row["what"]].set()
                await asyncio.sleep(0.01)

    async def _follow(self, order):
        history = []
        while not ({"shipped", "released"} & set(history) or order in self.cancelled):
            await asyncio.sleep(self._plan.period * 2)
            with suppress(AskTimeout):
                history = (await self._guild.ask(f"order/{order}", RawMessage("Status", {})))["history"]

    async def _until_placed(self, share):
        while len(self.placed) < self._plan.orders * share:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def _kill(self):
        dice = self._plan.chance("kills")
        for number in range(self._plan.kills):
            await self._until_placed(number / self._plan.kills)
            await asyncio.sleep(dice.uniform(0.1, 0.5))
            await kill_worker(self._shop, dice.choice(WORKERS), dice)
            self.kills += 1

    async def _back_up(self):
        await self._until_placed(0.5)
        self.placed_in_backup = set(self.placed)
        await back_up(self._shop.file, self.backup, self._shop.url(CLIENT))
        self.cancelled_in_backup = set(self.cancelled)
