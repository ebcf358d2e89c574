"""Runs generated handlers, many to a guild, and prints those that fail. `make soak-replay` calls it."""

import argparse
import asyncio
import gc
import logging
import random
import re
import resource
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from unittest.mock import patch

import redis
import uvloop

import guild as package
from guild import Guild, QuestionClosed
from tests.journal.generated import agents
from tests.journal.generated.oracle import Case, judge
from tests.journal.generated.programs import generate
from tests.journal.generated.restarts import MODES, Restarts
from tests.support.guilds import spec_of
from tests.support.servers import RedisServer

_PATIENCE = 15
"""Seconds in which no handler gets any further, after which those that are left count as stuck."""
_ROTATION = ("unload", "after", "unload", "sometimes", "unload", "before", *["unload"] * 3, "sometimes")
"""The modes of successive guilds. Restarting the worker costs several times as much as unloading does."""
_SETTINGS = {
    "partitions": 1,
    "concurrency": 1000,
    "attempts": 20,
    "max_crashes": 1000,  # The released code counts these restarts as crashes.
    "retry_delay": 0.001,
    "retry_max_delay": 0.001,
    "lease": 60,
    "grace": 1,
    "redis_timeout": 60,
    "user_events_length": 100_000,
}


async def run_guild(url, programs, mode):
    """Run these handlers side by side on an empty server. Returns their cases, and the count of restarts."""
    cases = {f"h{number}": Case(f"h{number}", program) for number, program in enumerate(programs)}
    settings = _SETTINGS | ({"max_loaded_waiting": 0} if mode == "unload" else {})
    spec = spec_of(settings=settings, subject=agents.Subject, peer=agents.Peer)
    restarts = Restarts(cases, mode, random.Random(programs[0].name))
    with patch.dict(agents.cases, cases), restarts.installed(), _noting_errors(cases):
        async with Guild.connect(spec, url) as guild:
            await asyncio.gather(*(guild.send(f"subject/{key}", agents.Start()) for key in cases))
            async with Guild.run(spec, url):
                while not _all_over(cases, url, time.monotonic() - restarts.last_news):
                    await _answer_questions(guild.user(agents.USER))
                    await asyncio.sleep(0.03)
                await asyncio.gather(*(_collect(guild, case) for case in cases.values()))
                await _collect_questions(guild, cases)
    for case in cases.values():
        case.faults = judge(case)
    return list(cases.values()), restarts.count


def _all_over(cases, url, quiet):
    """`quiet` is the time since any handler got further. A faulty one may leave things behind for good."""
    if all(case.ended for case in cases.values()) and not _has_leftovers(url):
        return True
    faulty = any(case.faults for case in cases.values())
    return quiet > (2 if faulty and all(case.ended or case.faults for case in cases.values()) else _PATIENCE)


def _has_leftovers(url):
    with redis.Redis.from_url(url) as client:
        return client.keys("guild:*:timers") or any(map(client.xlen, client.keys("guild:*:inbox:*")))


async def _answer_questions(user):
    async def answer(question):
        with suppress(QuestionClosed):
            await user.answer(question.id, question.text.split()[1])

    await asyncio.gather(*map(answer, await user.questions()))


async def _collect(guild, case):
    state = await guild.state(f"subject/{case.key}") or {"stamp": "", "spare": []}
    case.final, case.spare = case.histories[agents.history_number(state["stamp"])], state["spare"]
    for end in agents.GATHERED if "run.gather" in case.program.source else [""]:
        peer = await guild.state(f"peer/{case.key}{end}") or {"received": []}
        case.received.update(f"{label}/{end}" if end else label for label in peer["received"])


async def _collect_questions(guild, cases):
    await guild.send("peer/last", agents.Start())
    async for event in guild.user(agents.USER).events("0"):
        if event.kind == "question":
            if event.text == agents.LAST_WORDS:
                return
            key, label = event.text.split()[:2]
            cases[key].received[label] += 1


@contextmanager
def _noting_errors(cases):
    """Any error in the log but a `Flaky` is a fault. A parked handler might otherwise recover unseen."""

    class Noting(logging.Handler):
        def emit(self, record):
            text, error = record.getMessage(), record.exc_info and record.exc_info[1]
            if isinstance(error, ExceptionGroup):
                error = error.split(agents.Flaky)[1] or agents.Flaky()
            if not isinstance(error, agents.Flaky):
                named = re.search(r"subject/(\w+)", text)
                for case in [cases[named[1]]] if named else cases.values():
                    case.faults.append(f"{text}: {error!r}")

    with patch.multiple(logging.getLogger("guild"), handlers=[Noting(logging.ERROR)], propagate=False):
        yield


def describe(case, mode):
    seed, number = case.program.name.split(":")
    history = case.final or case.histories[max(case.committed, default=0)]
    return "\n".join([
        f"--- make soak-replay SEED={seed} ONLY={number} MODE={mode}",
        case.program.source,
        *(f"{place:4} {event}" for place, event in enumerate(history)),
        *(f"FAULT: {fault}" for fault in dict.fromkeys(case.faults)),
    ])  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--handlers", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", type=int, help="run copies of this handler, since timing varies")
    parser.add_argument("--mode", choices=MODES, action="append", help="by default they take turns")
    parser.add_argument("--per-guild", type=int, default=200)
    options = parser.parse_args()
    modes, size, totals = options.mode or _ROTATION, options.per_guild, Counter()
    numbers = range(options.handlers) if options.only is None else [options.only] * size
    started, shown = time.monotonic(), set()
    print(f"Testing {package.__path__[0]}", flush=True)
    gc.freeze()
    gc.set_threshold(100_000)  # Otherwise collections take much of the time.
    with RedisServer() as server:
        for turn, first in enumerate(range(0, len(numbers), size)):
            server.call("FLUSHALL")
            mode = modes[turn % len(modes)]
            programs = [generate(options.seed, number) for number in numbers[first : first + size]]
            cases, restarts = uvloop.run(run_guild(server.url, programs, mode))
            failed = [case for case in cases if case.faults]
            totals.update(handlers=len(cases), failed=len(failed), restarts=restarts)
            totals.update(runs=sum(case.runs for case in cases))
            for case in failed:
                if case.program.name not in shown:
                    shown.add(case.program.name)
                    print(describe(case, mode), flush=True)
            print(mode, dict(totals), f"{time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    cpu = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(
        "{failed} of {handlers} handlers failed, in {runs} runs and {restarts} restarts.".format_map(totals),
        f"It took {time.monotonic() - started:.0f} s, and {cpu:.0f} s of CPU with Redis's.",
    )
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main())
