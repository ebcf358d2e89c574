"""Lists dead letters and acts on them in bulk, in bounded steps because there may be a great many."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from guild.admin.dead_tally import Tally, read_tally
from guild.admin.paging import MOST_STEPS, Page, numbers_in
from guild.client.connection import Connection
from guild.client.dead_letters import DeadLetter, find_each, gone, is_id, letter_order, read_dead_letter
from guild.core.errors import Cancelled, InvalidValue, NotFound
from guild.streams.broker import Broker, entry_order
from guild.streams.commands import logs


@dataclass(slots=True)
class BulkResult:
    """Which dead letters an action succeeded on, and why it failed on the others."""

    done: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """The error for each dead letter that was left unchanged, by its id."""


@dataclass(frozen=True, slots=True)
class DeadCount:
    agent: str
    reason: str
    count: int


@dataclass(frozen=True, slots=True)
class DeadCounts:
    counts: list[DeadCount]
    counted_all: bool
    """False if there were too many for one call, which leaves the newest out."""


async def read_counts(connection: Connection) -> DeadCounts:
    tallies = [await read_tally(shard.broker) for shard in connection.shards]
    counts = sum((tally.counts for tally in tallies), Counter[tuple[str, str]]())
    return DeadCounts(
        [DeadCount(*names, count) for names, count in sorted(counts.items())],
        counted_all=counts.total() >= sum(tally.length for tally in tallies),
    )


async def letters_page(
    connection: Connection, agent: str | None, reason: str | None, cursor: str | None, most: int
) -> Page[DeadLetter]:
    """About `most` dead letters that match, newest first and without payloads.

    The cursor is the entry id at which to go on, so letters that come or go meanwhile shift no page.
    """
    pages = [await _shards_page(shard.broker, agent, reason, cursor, most) for shard in connection.shards]
    letters = sorted((letter for page in pages for letter in page.items), key=_order, reverse=True)
    ends = [letter_order(page.next)[:2] for page in pages if page.next]
    ends += [_order(letters[most - 1])[:2]] if len(letters) > most else []
    if not ends:
        return Page(letters, None)
    return Page([letter for letter in letters if _order(letter) >= max(ends)], "{}-{}".format(*max(ends)))


def _order(letter: DeadLetter) -> tuple[int, int, int]:
    return letter_order(letter.id)


async def _shards_page(
    broker: Broker, agent: str | None, reason: str | None, cursor: str | None, most: int
) -> Page[DeadLetter]:
    before = b"%d-%d" % tuple(numbers_in(cursor, 2)) if cursor else None
    letters: list[DeadLetter] = []
    steps = 0
    for after, end in _spans_with(await read_tally(broker), agent, reason):
        before = min(filter(None, (before, end)), key=entry_order, default=None)
        more = before is None or entry_order(after) < entry_order(before)
        while more:
            if before and steps >= MOST_STEPS:
                return Page(letters, before.decode())
            entries, following = await logs.back_from(broker, broker.keys.dead, before, after)
            found = (read_dead_letter(entry, broker.keys.shard) for entry in entries)
            letters += (each for each in found if _matches(each, agent, reason))
            if len(letters) > most:
                return Page(letters[:most], letters[most - 1].id)
            before, more, steps = entries[-1][0] if entries else before, bool(following), steps + 1
    return Page(letters, None)


def _spans_with(tally: Tally, agent: str | None, reason: str | None) -> Iterator[tuple[bytes, bytes | None]]:
    """The pairs of ids between which letters that match may lie, newest first."""
    yield tally.last, None
    agent_type = agent and agent.partition("/")[0]
    for stretch in reversed(tally.stretches):
        if any(agent_type in (None, names[0]) and reason in (None, names[1]) for names in stretch.counts):
            milliseconds, sequence = entry_order(stretch.last)
            yield stretch.after, b"%d-%d" % (milliseconds, sequence + 1)


def _matches(letter: DeadLetter, agent: str | None, reason: str | None) -> bool:
    return agent in (None, letter.agent.type, str(letter.agent)) and reason in (None, letter.reason)


async def matching(
    connection: Connection, agent: str | None, reason: str | None, *, payloads: bool, after: str | None = None
) -> AsyncIterator[DeadLetter]:
    """Yield the dead letters that match, oldest first, from the start or after the one with this id.

    Those added after the call are left out, because one that is retried may fail again at once.
    """
    if after is not None and not is_id(after):
        raise InvalidValue(f"{after!r} is not the id of a dead letter. `guild dead` lists them.")
    readers = [_matching_in(shard, agent, reason, payloads, after) for shard in connection.shards]
    fronts = [(letter, reader) for reader in readers if (letter := await anext(reader, None))]
    while fronts:
        letter, reader = fronts.pop(min(range(len(fronts)), key=lambda index: _order(fronts[index][0])))
        yield letter
        if following := await anext(reader, None):
            fronts.append((following, reader))


async def _matching_in(
    shard: Connection, agent: str | None, reason: str | None, payloads: bool, after: str | None
) -> AsyncIterator[DeadLetter]:
    broker, stream, seen = shard.broker, shard.keys.dead, letter_order(after or "0-0")
    last, _ = await logs.sample(broker, stream, 1, newest_first=True)
    if not last:
        return
    start = b"%d-%d" % (seen[0] - 1, 2**63) if seen[0] else None
    async for page in logs.pages(broker, stream, whole=False, after=start, until=last[0][0]):
        found = (read_dead_letter(entry, shard.keys.shard) for entry in page)
        letters = [letter for letter in found if _order(letter) > seen and _matches(letter, agent, reason)]
        if payloads:
            whole = find_each(shard, [letter.id for letter in letters], whole=True)
            letters = [letter async for some in whole for letter in some]
        for letter in letters:
            yield letter


async def apply_to_each(
    connection: Connection, action: Callable[[Connection, str], Awaitable[None]], ids: Iterable[str]
) -> BulkResult:
    """Apply an action to each id in order. One that is gone or refused does not stop the others."""
    result, distinct = BulkResult(), list(dict.fromkeys(ids))

    async def apply(letter_id: str) -> None:
        try:
            await action(connection, letter_id)
        except (NotFound, InvalidValue, Cancelled) as error:
            result.errors[letter_id] = str(error)
        else:
            result.done.append(letter_id)

    # An action may hold its whole letter, so only those that fit into one page run together.
    async for page in find_each(connection, distinct, whole=False):
        await asyncio.gather(*(apply(letter.id) for letter in page))
    tried = {*result.done, *result.errors}
    result.errors |= {each: str(gone(each)) for each in distinct if each not in tried}
    return result


def as_data(letter: DeadLetter) -> dict[str, Any]:
    """Return a dead letter as a dict, with its instance written `type/key` as in every other result."""
    return {each.name: getattr(letter, each.name) for each in fields(letter)} | {"agent": str(letter.agent)}
