"""Removes all that a guild keeps for one user."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import orjson

from guild.client.connection import Connection
from guild.client.idempotency import MessageIdentity
from guild.client.requests import Request
from guild.core.directory import AgentInfo, Directory
from guild.core.envelope import Head, StoredQuestion
from guild.core.ids import partition_of
from guild.core.messages import RawMessage
from guild.core.outcomes import FAILURE
from guild.outbound.batch import Batch, Effect, failure_body
from guild.outbound.removal import remove_instance
from guild.streams.broker import as_dict
from guild.streams.commands import logs, timers, users
from guild.streams.commands.handled_log import LOG_COLUMNS

_TIMEOUT = 60.0


async def open_questions(connection: Connection, user: str) -> list[StoredQuestion]:
    return list(map(orjson.loads, await users.questions(connection.broker, user)))


async def send_and_wait(
    connection: Connection,
    agent: AgentInfo,
    directory: Directory,
    identity: MessageIdentity,
    head: Head,
    deliver: Effect,
) -> bool:
    """Send a message. If a live worker hosts its agent, wait until it is handled, and return True."""
    if not any(agent.id in worker.agents for worker in directory.workers):
        await connection.writer.submit(deliver, identity)
        return False
    await Request(connection, identity, head, deliver, to=agent.id, timeout=_TIMEOUT).result(None)
    return True


async def forget(connection: Connection, user: str) -> None:
    keys, submit = connection.keys, connection.writer.submit
    directory = await connection.catalog.with_workers()
    own = {agent.id: agent for agent in directory if agent.scope == "user" or agent.proxy}

    withdrawn = failure_body("cancelled", "The user who was asked has been forgotten.")
    # The proxies go last, so that they first handle whatever the other instances still send them.
    for proxies in (False, True):
        agents = [agent for agent in own.values() if bool(agent.proxy) == proxies]
        await asyncio.gather(*(_forget_instance(connection, agent, directory, user) for agent in agents))
        for question in await open_questions(connection, user):
            await submit(partial(Batch.close_question, question=question, name=FAILURE, body=withdrawn))
    for agent in connection.catalog.about.retired.values():
        if agent.scope == "user":
            await submit(partial(_drop_state, agent, user))

    addresses = {f"{agent}/{user}" for agent in own}

    def drop_timers(page: dict[bytes, bytes]) -> Iterator[Effect]:
        for timer_id, written in page.items():
            timer = orjson.loads(written)
            if timer["kind"] == "deliver" and timer["agent"] in own and timer["key"] == user:
                yield partial(_drop_delayed, timer_id.decode(), timer["head"]["conv"])
            elif timer["kind"] == "outcome" and timer["reply"].get("inbox") in addresses:
                yield partial(Batch.remove_timer, timer_id=timer_id.decode())

    # Timers and logs have no index by user, so all of them are read, a page at a time.
    async for page in timers.pages(connection.broker):
        await asyncio.gather(*map(submit, drop_timers(page)))

    def is_theirs(fields: dict[bytes, bytes]) -> bool:
        addressed = fields[b"key"] == user.encode() and fields.get(b"agent", b"").decode() in own
        return addressed or _head(fields).get("user") == user

    def names_them(fields: dict[bytes, bytes]) -> bool:
        return any(row[LOG_COLUMNS.index("key")] == user for row in orjson.loads(fields[b"rows"]))

    await _purge(connection, keys.dead, is_theirs)
    await _purge(connection, keys.handled, names_them)
    async for topic in logs.topics(connection.broker):
        await _purge(connection, keys.topic_log(topic), is_theirs)

    async for key in users.kept_answer_keys(connection.broker, user):
        await submit(partial(Batch.delete, key=key))
    for key in (keys.events(user), keys.pieces(user), keys.kept_for(user)):
        await submit(partial(Batch.delete, key=key))


async def _forget_instance(connection: Connection, agent: AgentInfo, directory: Directory, user: str) -> None:
    """Remove a user's instance. Its worker does that, if it has one, since it may cache the state."""
    identity, head, body = connection.compose(agent.id, RawMessage("guild.Forget", None), None)
    head["control"] = "forget"
    if not await send_and_wait(
        connection, agent, directory, identity, head, lambda batch: batch.deliver(agent.id, user, head, body)
    ):
        await connection.writer.submit(partial(_drop_state, agent, user))


def _drop_state(agent: AgentInfo, user: str, batch: Batch) -> None:
    remove_instance(agent.id, partition_of(user, agent.partitions), user, batch, agent)


def _drop_delayed(timer_id: str, conversation: str, batch: Batch) -> None:
    batch.remove_timer(timer_id)
    batch.drop_member(batch.keys.delayed(conversation), timer_id)


def _head(fields: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(orjson.loads(fields[b"head"]))
    except (ValueError, TypeError):
        return {}


async def _purge(connection: Connection, stream: str, unwanted: Callable[[dict[bytes, bytes]], bool]) -> None:
    async for page in logs.pages(connection.broker, stream, whole=False):
        if entry_ids := [entry_id for entry_id, fields in page if unwanted(as_dict(fields))]:
            await connection.writer.submit(partial(_remove_entries, stream, entry_ids))


def _remove_entries(stream: str, entry_ids: list[bytes], batch: Batch) -> None:
    batch.remove_entries(stream, entry_ids)
