"""Lists dead letters and acts on them in bulk, in bounded steps because there may be a great many."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from guild.client.connection import Connection
from guild.client.dead_letters import DeadLetter, find_each, gone, read_dead_letter
from guild.core.errors import InvalidValue, NotFound
from guild.core.settings import MIB
from guild.streams.commands import logs

_NEWEST = 1000


@dataclass(slots=True)
class BulkResult:
    """Which dead letters an action succeeded on, and why it failed on the others."""

    done: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """The error for each dead letter that was left unchanged, by its id."""


async def newest_letters(connection: Connection, most: int = _NEWEST) -> list[DeadLetter]:
    """Return the newest dead letters first, without payloads: `most` of them, or fewer if they are large."""
    entries, _ = await logs.sample(
        connection.broker, connection.keys.dead, most, newest_first=True, most_bytes=4 * MIB
    )
    return [read_dead_letter(entry) for entry in entries]


async def matching(
    connection: Connection, agent: str | None, reason: str | None, *, payloads: bool
) -> AsyncIterator[DeadLetter]:
    """Yield the dead letters that match, oldest first.

    Those added after the call are left out, because one that is retried may fail again at once.
    """
    broker, stream = connection.broker, connection.keys.dead
    last, _ = await logs.sample(broker, stream, 1, newest_first=True)
    if not last:
        return
    async for page in logs.pages(broker, stream, whole=False, until=last[0][0]):
        letters = [
            letter
            for letter in map(read_dead_letter, page)
            if agent in (None, letter.agent.type, str(letter.agent)) and reason in (None, letter.reason)
        ]
        if payloads:
            found = find_each(connection, [letter.id for letter in letters], whole=True)
            letters = [read_dead_letter(entry) async for entries in found for entry in entries]
        for letter in letters:
            yield letter


async def apply_to_each(
    connection: Connection, action: Callable[[Connection, str], Awaitable[None]], ids: Iterable[str]
) -> BulkResult:
    """Apply an action to each id in order. One that is gone or unreadable does not stop the others."""
    result, distinct = BulkResult(), list(dict.fromkeys(ids))

    async def apply(letter_id: str) -> None:
        try:
            await action(connection, letter_id)
        except (NotFound, InvalidValue) as error:
            result.errors[letter_id] = str(error)
        else:
            result.done.append(letter_id)

    # An action may hold its whole letter, so only those that fit into one page run together.
    async for page in find_each(connection, distinct, whole=False):
        await asyncio.gather(*(apply(entry_id.decode()) for entry_id, _ in page))
    tried = {*result.done, *result.errors}
    result.errors |= {each: str(gone(each)) for each in distinct if each not in tried}
    return result


def as_data(letter: DeadLetter) -> dict[str, Any]:
    """Return a dead letter as a dict, with its instance written `type/key` as in every other result."""
    return {each.name: getattr(letter, each.name) for each in fields(letter)} | {"agent": str(letter.agent)}
