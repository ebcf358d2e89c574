"""The pizza shop of typescript/example, while its workers and their child processes are killed."""

import asyncio
import io
import json
import os
import shutil
import signal
import tempfile
from collections import Counter
from contextlib import redirect_stderr, suppress
from pathlib import Path
from time import monotonic

from guild import Guild, RawMessage
from guild.spec.files import load_spec
from tests.faults.chaos.run import Report
from tests.support.node import PACKAGE, build_package, children_of
from tests.support.processes import Processes
from tests.support.servers import RedisServer
from tests.support.waiting import eventually

ITEMS = ("margherita", "marinara", "diavola")
_MESSAGES_PER_ORDER = 4
_STALL_SECONDS = 60

# Deaths are so frequent here that a message may meet many by chance.
_SETTINGS = {"lease": 1, "retry_delay": 0.01, "max_crashes": 1000, "max_loaded_waiting": 8}


async def run(plan):
    build_package()
    report, started = Report(plan, Path(tempfile.mkdtemp(prefix=f"guild-chaos-{plan.seed}-"))), monotonic()
    with RedisServer() as server, Processes() as processes:
        shop = _Shop(plan, report, server.url, processes)
        try:
            await shop.play()
        except* Exception as failures:
            report.problems += [f"run: {error!r}" for error in failures.exceptions]
        while shop.workers:
            shop.dismiss(0)
    report.seconds = monotonic() - started
    if not report.problems:
        shutil.rmtree(report.folder)
    return report


def _guild_file(folder):
    """The example with other settings. It stands elsewhere, so its paths are made whole."""
    example = PACKAGE / "example"
    spec = load_spec(example / "guild.yaml", import_classes=False).model_dump(
        mode="json", exclude_defaults=True
    )
    for agent in spec["agents"]:
        if "command" in agent:
            agent["command"][1] = str(example / agent["command"][1])
    (file := folder / "pizza.json").write_text(
        json.dumps(spec | {"import_paths": [str(example)], "settings": _SETTINGS})
    )
    return file


class _Shop:
    def __init__(self, plan, report, url, processes):
        self._plan, self._report, self._url, self._processes = plan, report, url, processes
        self._file = _guild_file(report.folder)
        self._orders, self._items = Counter(), Counter()
        self._open = True
        self.workers = []

    async def play(self):
        await asyncio.gather(self._start_worker(), self._start_worker())
        async with Guild.connect("pizza", self._url) as guild:
            async with asyncio.TaskGroup() as tasks:
                for number in range(self._plan.accounts):
                    tasks.create_task(self._order(guild, str(number)))
                await self._strike()
                self._open = False
            await guild.wait_idle(_STALL_SECONDS)
            await self._audit(guild)

    async def _order(self, guild, customer):
        """Each customer always has an order under way, so every kill falls on some."""
        chance = self._plan.chance(f"customer {customer}")
        while self._open:
            want = {"item": chance.choice(ITEMS), "count": chance.randint(1, 5)}
            await guild.ask(f"desk/{customer}", RawMessage("Want", want), timeout=_STALL_SECONDS)
            self._orders[customer] += 1
            self._items[want["item"]] += want["count"]
            self._report.messages += _MESSAGES_PER_ORDER

    async def _strike(self):
        plan, report, chance = self._plan, self._report, self._plan.chance("kills")
        for number in range(1, plan.faults + 1):
            await self._handled(max(plan.messages * number // (plan.faults + 1), report.messages + 1))
            seat = chance.randrange(len(self.workers))
            if number % 3:
                child = await eventually(lambda s=seat: children_of(self.workers[s].pid), _STALL_SECONDS)
                with suppress(ProcessLookupError):
                    os.kill(chance.choice(child), signal.SIGKILL)
                report.faults["SIGKILL of a child process"] += 1
            else:
                self.dismiss(seat)
                await self._start_worker()
                report.faults["SIGKILL of a worker"] += 1
        await self._handled(plan.messages)

    async def _handled(self, messages):
        while self._report.messages < messages:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def _start_worker(self):
        self.workers.append(worker := self._processes.worker(self._file, url=self._url, ready=False))
        await worker.ready(120)

    def dismiss(self, seat):
        worker = self.workers.pop(seat)
        for line in worker.logs():
            if line["level"] == "error" and "killed by signal 9" not in line.get("why", ""):
                self._report.problems.append(f"worker: logged {line}")
        with (self._report.folder / "workers.log").open("a") as log:
            log.write(f"--- process {worker.pid}\n{worker.stderr}")
        with redirect_stderr(io.StringIO()):
            worker.close()

    async def _audit(self, guild):
        """The tax is random, so the sums agree only if each step's result was recorded once."""
        expected, cents = {}, 0
        for customer, orders in self._orders.items():
            paid = (await guild.state(f"desk/{customer}"))["cents"]
            expected[f"desk/{customer}"] = expected[f"pricing/{customer}"] = {"quotes": orders, "cents": paid}
            cents += paid
        expected["ledger"] = {"quotes": self._orders.total(), "cents": cents}
        expected |= {f"stock/{item}": {"sold": count} for item, count in self._items.items()}
        for instance, state in expected.items():
            if (found := await guild.state(instance)) != state:
                self._report.problems.append(f"once: {instance} has {found}, and not {state}")
        self._report.problems += [f"dead: {letter}" for letter in await guild.dead_letters(limit=5)]
