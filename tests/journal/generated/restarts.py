"""Watches a worker's commits, which are its only way to write what handlers did, and interrupts it there."""

import asyncio
import re
import time
from contextlib import contextmanager
from unittest.mock import patch

from guild.streams.link import ServerChanged
from guild.streams.writer import Writer

MODES = ("before", "after", "sometimes", "unload")
"""The worker loses its memory before each commit that has a new checkpoint, or after each, or at a few, so
that long stretches are replayed too. With `unload`, each handler leaves memory whenever it waits."""

_MARK = re.compile(r"(stamp|result)~(\w+)~(\w+)~(?:\d+~)?")


class Restarts:
    def __init__(self, cases, mode, chance):
        self.count = 0
        self.last_news = time.monotonic()
        self._cases, self._mode, self._chance = cases, mode, chance
        self._seen = set()
        self._gathered = False

    @contextmanager
    def installed(self):
        commit = Writer.commit

        async def commit_or_restart(writer, effects, *arguments, **options):
            marks = list(_MARK.finditer(repr(effects.args)))
            news, moment = set(map(self._checkpoint, marks)) - self._seen, None
            if news and self._mode != "unload" and not self._gathered:
                await self._gather()
                return "stale", []  # The worker builds the commit again, with all that has joined it.
            if news:
                self._seen |= news
                self.last_news, self._gathered, moment = time.monotonic(), False, self._moment()
            if moment != "before":
                result = await commit(writer, effects, *arguments, **options)
                if result.status == "ok":
                    self._note_committed(marks)
                if moment != "after":
                    return result
            self.count += 1
            raise ServerChanged("The test interrupts the worker.")

        with patch.object(Writer, "commit", commit_or_restart):
            yield

    def _moment(self):
        if self._mode == "sometimes":
            return self._chance.choice(["before", "after", *[None] * 4])
        return self._mode

    def _checkpoint(self, mark):
        """It is the same when a checkpoint is made again. That must get through, or no step would run."""
        kind, key, name = mark.groups()
        return key, self._cases[key].histories[int(name)][-1][:2] if kind == "stamp" else name

    async def _gather(self):
        """Let every handler reach its next checkpoint, so that one restart serves them all."""
        before = None
        while (events := sum(case.events for case in self._cases.values())) != before:
            before = events
            await asyncio.sleep(0.005)
        self._gathered = True

    def _note_committed(self, marks):
        for mark in marks:
            kind, key, name = mark.groups()
            case = self._cases[key]
            if kind == "result":
                case.results.setdefault(name, mark[0])
            else:
                case.committed.add(int(name))
                case.ended |= case.histories[int(name)][-1].verb == "returned"
