"""Writes a handler from a seed, as Python source.

It is source, and not a tree, because a replay tells some calls apart by their place in the code, and because
a failing handler is then printed as a user would have written it. `run` is an `agents.Script`.
"""

import random
from itertools import count
from typing import NamedTuple


class Program(NamedTuple):
    name: str
    source: str
    retries: bool
    """Whether an error may escape it in its first attempts."""


class Place(NamedTuple):
    """What the code at some place may do."""

    depth: int = 0
    caught: bool = False
    """An `Expected` error would be caught."""
    may_fail: bool = False
    """A `Flaky` error may be raised."""
    root: bool = True
    locked: bool = False
    in_set: bool = False
    """Its task may be cancelled together with others, in the order of a set."""
    guarded: bool = False
    """A `finally` of the same task follows."""

    @property
    def only_calls(self):
        """Guild orders the cancels that strike its own calls. One at a lock or queue acts at once."""
        return self.in_set and self.guarded


def generate(seed, number):
    name = f"{seed}:{number}"
    chance = random.Random(name)
    retries = chance.random() < 0.3
    author = _Author(chance)
    body = author.block(Place(may_fail=retries), chance.randint(1, 3))
    lines = ["async def handler(run):", *_indent(["lock = asyncio.Lock()", *body])]
    source = "\n".join(lines)
    return Program(name, source, "flaky" in source)


def _indent(lines):
    return [f"    {line}" for line in lines]


class _Author:
    def __init__(self, chance):
        self.chance = chance
        self.numbers = count(1)
        self.room = chance.randint(2, 6)
        """Once it has written this many calls, it opens nothing more."""

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def pause(self):
        return self.chance.choice([0, 0, 0.001, 0.005, 0.02])

    def block(self, place, length=None):
        length = length or self.chance.choice([1, 1, 2] if self.room > 0 else [1])
        return [line for _ in range(length) for line in self.statement(place)]

    def statement(self, place):
        if self.room > 0 and self.chance.random() < 0.8 / (1 + place.depth):
            compounds = [self.catch, self.clean_up] * 2 + [self.branch]
            if not place.only_calls:
                compounds += [self.race] * 3 + [self.gather, self.task_group, self.as_completed, self.queue]
                compounds += [self.background] if place.locked else [self.background, self.lock]
            return self.chance.choice(compounds)(place._replace(depth=place.depth + 1))
        self.room -= 1
        return [*self.aside(place), self.call(place), *self.aside(place)]

    # Calls

    def aside(self, place):
        """Something that is no checkpoint."""
        match self.chance.randrange(14):
            case 0 | 1 | 2:
                return [f"await run.send({self.name('send')!r})"]
            case 3:
                return [f"run.{self.chance.choice(['uuid', 'now'])}({self.name('read')!r})"]
            case 4 if not place.only_calls:
                return ["await asyncio.sleep(0)"]
            case 5 if not place.only_calls:
                return [f"for _ in range({self.chance.choice([2, 2, 5, 5, 50])}): await asyncio.sleep(0)"]
        return []

    def call(self, place):
        choose, pause = self.chance.choice, self.pause()
        if place.may_fail and self.chance.random() < 0.3:
            if place.root and choose([True, False]):
                return f"run.flaky({self.name('check')!r})"
            kind, arguments = "step", f", {pause}, ends='flaky', plain={choose([False, False, True])}"
        elif place.caught and self.chance.random() < 0.5:
            kind, arguments = choose([
                ("step", f", {pause}, ends='declined'"),
                ("step", ", ends='declined', plain=True"),
                ("ask", ", ends='refused'"),
                ("ask", ", ends='timeout'"),
                ("wait_for", f", {pause}, timeout=0.005"),
            ])  # fmt: skip
        else:
            kind, arguments = choose([
                *[("ask", f", {pause}"), ("step", f", {pause}"), ("sleep", f", {pause}")] * 2,
                ("ask", f", {pause}, agrees=True"),
                ("gather", f", quorum={choose([1, 2, None])}"),
                ("step", ", plain=True"),
                ("wait_for", f", {pause}"),
                ("wait_for", f", {pause}, shared=True"),
                ("ask_user", ""),
                ("flush", ""),
            ])  # fmt: skip
        return f"await run.{kind}({self.name(kind)!r}{arguments})"

    # Control flow

    def branch(self, place):
        return ["if run.coin():", *_indent(self.block(place)), "else:", *_indent(self.block(place, 1))]

    def catch(self, place):
        # An error that is raised in the `except` would have the caught one made afresh too, as its cause.
        body, way_out = self.block(place._replace(caught=True)), self.block(place._replace(may_fail=False), 1)
        return ["try:", *_indent(body), "except* Expected:", *_indent(way_out)]

    def clean_up(self, place):
        body = self.block(place._replace(guarded=True))
        way_out = self.block(place._replace(caught=False, may_fail=False), 1)
        return ["try:", *_indent(body), "finally:", *_indent(way_out)]

    def lock(self, place):
        return ["async with lock:", *_indent(self.block(place._replace(locked=True)))]

    # Tasks

    def functions(self, place, most=3, last=()):
        """Some functions to run as tasks: their source, and a call of each."""
        lines, calls = [], []
        for _ in range(min(most, self.chance.choice([2, 2, 3]))):
            name = self.name("branch")
            body = [
                *self.block(place._replace(root=False, guarded=False)),
                *(line.format(name) for line in last),
            ]
            lines += [f"async def {name}():", *_indent([*body, f"return {name!r}"])]
            calls.append(f"{name}()")
        return lines, calls

    def tasks(self, place, most=3):
        (lines, calls), name = self.functions(place, most), self.name("tasks")
        return [*lines, f"{name} = [{', '.join(f'run.start({call})' for call in calls)}]"], name

    def gather(self, place):
        lines, calls = self.functions(place)
        return [*lines, f"run.note(await asyncio.gather({', '.join(calls)}))"]

    def task_group(self, place):
        (lines, calls), group = self.functions(place._replace(in_set=True)), self.name("group")
        starts = [f"{group}.create_task({call})" for call in calls]
        return [*lines, f"async with asyncio.TaskGroup() as {group}:", *_indent(starts)]

    def as_completed(self, place):
        # It starts coroutines in the order of a set, which differs from run to run, so it is given tasks.
        lines, tasks = self.tasks(place)
        return [*lines, f"for each in asyncio.as_completed({tasks}):", "    run.note(await each)"]

    def queue(self, place):
        queue, group = self.name("queue"), self.name("group")
        lines, calls = self.functions(place._replace(in_set=True), last=[f"await {queue}.put({{!r}})"])
        taking = [line for _ in calls for line in (f"run.note(await {queue}.get())", *self.aside(place))]
        return [
            f"{queue} = asyncio.Queue({self.chance.choice([0, 1])})",
            *lines,
            f"async with asyncio.TaskGroup() as {group}:",
            *_indent([*(f"{group}.create_task({call})" for call in calls), *taking]),
        ]

    def race(self, place):
        in_set = self.chance.choice([True, False])
        lines, tasks = self.tasks(place._replace(in_set=place.in_set or in_set))
        lines += [
            f"await asyncio.wait({tasks}, return_when=asyncio.FIRST_COMPLETED)",
            f"run.note(['won by', *(task.result() for task in {tasks} if task.done())])",
        ]
        cancel = f"for task in {f'set({tasks})' if in_set else tasks}: task.cancel()"
        join = f"await asyncio.gather(*{tasks}, return_exceptions=True)"
        match self.chance.randrange(6):
            case 0:
                return [*lines, cancel]
            case 1:
                return [*lines, cancel, join]
            case 2 | 3:
                return [*lines, *self.block(place, 1), cancel]
            case 4:
                return [*lines, *self.block(place, 1), f"await asyncio.gather(*{tasks})"]
        return lines

    def background(self, place):
        lines, tasks = self.tasks(place, most=1)
        return [*lines, *self.block(place), f"run.note(await {tasks}[0])"]
