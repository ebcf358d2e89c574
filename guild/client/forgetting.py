"""Removes all that a guild keeps for one user, or for one of their threads."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import orjson

from guild.client.connection import Connection
from guild.client.idempotency import MessageIdentity
from guild.client.instances import with_state
from guild.client.requests import Request
from guild.core.directory import AgentInfo, Directory
from guild.core.envelope import FORGET, INTERRUPT, Head, StoredQuestion
from guild.core.ids import partition_of
from guild.core.messages import RawMessage
from guild.core.outcomes import FAILURE
from guild.core.threads import split_key, thread_key
from guild.outbound.batch import Batch, Effect, failure_body
from guild.outbound.removal import remove_instance
from guild.outbound.screens import announce_change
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


async def delete_thread(connection: Connection, user: str, thread: str) -> None:
    """Delayed messages for its instances stay until they are due, and are then dropped."""
    await _remove_instances(connection, user, [thread], "The thread was deleted.")
    await purge_events(connection, user, thread)

    def remove(batch: Batch) -> None:
        _drop_thread(user, thread, batch)
        announce_change(batch, batch.settings, user, thread)

    await connection.writer.submit(remove)


async def purge_events(connection: Connection, user: str, thread: str | None, until: str = "+_+") -> None:
    """Remove a thread's events from the logs that all of a user's threads share, up to a cursor."""
    mark = (thread or "").encode()
    for log, end in zip(
        (connection.keys.events(user), connection.keys.pieces(user)), until.split("_"), strict=True
    ):
        await _purge(connection, log, lambda fields: fields.get(b"thread", b"") == mark, end.encode())


async def _remove_instances(connection: Connection, user: str, threads: list[str | None], why: str) -> None:
    """Remove the instances of these threads, where None stands for the user."""
    directory, submit = await connection.catalog.with_workers(), connection.writer.submit

    def keys_of(agent: AgentInfo) -> list[str]:
        per_thread = agent.scope == "thread" or agent.proxy or getattr(agent, "per_thread", False)
        own = threads if per_thread else [None] if None in threads and agent.scope == "user" else []
        return [thread_key(user, thread) for thread in own]

    instances = [(agent, key) for agent in directory for key in keys_of(agent)]
    withdrawn = failure_body("cancelled", why)
    # A cancelled handler sends its compensations. They need the state, so they must come before it goes.
    await asyncio.gather(
        *(
            _control(connection, agent, directory, key, INTERRUPT)
            for agent, key in instances
            if not agent.proxy
        )
    )
    # The proxies go last, so that they first handle whatever the other instances still send them.
    for proxies in (False, True):
        some = [(agent, key) for agent, key in instances if bool(agent.proxy) == proxies]
        await asyncio.gather(*(_forget_instance(connection, agent, directory, key) for agent, key in some))
        for question in await open_questions(connection, user):
            if None in threads or question.get("thread") in threads:
                close = partial(Batch.close_question, question=question, name=FAILURE, body=withdrawn)
                for home in connection.named(question.get("home")):
                    await home.writer.submit(close)
    for agent in connection.catalog.about.retired.values():
        await asyncio.gather(*(submit(partial(_drop_state, agent, key)) for key in keys_of(agent)))


def _drop_thread(user: str, thread: str, batch: Batch) -> None:
    batch.delete(batch.keys.transcript(thread_key(user, thread)))
    batch.drop(batch.keys.threads(user), thread)
    batch.drop(batch.keys.titles(user), thread)


async def _threads_with_state(connection: Connection, user: str) -> set[str]:
    """A late message can bring back an instance of a thread that was deleted, and so is in no list."""
    directory = await connection.catalog.with_workers()
    found = [
        split_key(instance.key)
        for agent in directory
        if agent.scope == "thread"
        async for instance in with_state(connection, agent.id, f"{user}#", [connection])
    ]
    return {thread for owner, thread in found if thread and owner == user}


async def forget(connection: Connection, user: str, threads: list[str]) -> None:
    """`connection` is that of the user's shard."""
    keys, submit = connection.keys, connection.writer.submit
    threads = list({*threads, *await _threads_with_state(connection, user)})
    # Screens learn of the end when the log goes, so there must be one. It expires long before a transcript.
    await submit(lambda batch: announce_change(batch, batch.settings, user, None))
    await _remove_instances(connection, user, [None, *threads], "The user who was asked has been forgotten.")
    for shard in connection.shards:
        await _remove_traces(shard, user)
    await asyncio.gather(*(submit(partial(_drop_thread, user, thread)) for thread in threads))

    def remove_the_rest(batch: Batch) -> None:
        for key in (keys.events(user), keys.pieces(user), keys.transcript(user)):
            batch.delete(key)
        batch.notify(keys.news, keys.name_of(keys.events(user)))

    await submit(remove_the_rest)


async def _remove_traces(connection: Connection, user: str) -> None:
    """Remove what names the user from one shard's timers, logs and kept answers."""
    keys, submit = connection.keys, connection.writer.submit
    await connection.flush()
    await connection.catalog.refresh()
    own = {agent.id for agent in connection.catalog.directory if agent.scope != "shared" or agent.proxy}

    def is_own(agent: str, key: str) -> bool:
        return agent in own and split_key(key)[0] == user

    def drop_timers(page: dict[bytes, bytes]) -> Iterator[Effect]:
        for timer_id, written in page.items():
            timer = orjson.loads(written)
            if timer["kind"] == "deliver" and is_own(timer["agent"], timer["key"]):
                yield partial(_drop_delayed, timer_id.decode(), timer["head"]["conv"])
            elif timer["kind"] == "outcome" and is_own(*timer["reply"].get("inbox", "/").split("/", 1)):
                yield partial(Batch.remove_timer, timer_id=timer_id.decode())

    # Timers and logs have no index by user, so all of them are read, a page at a time.
    async for page in timers.pages(connection.broker):
        await asyncio.gather(*map(submit, drop_timers(page)))

    def is_theirs(fields: dict[bytes, bytes]) -> bool:
        addressed = is_own(fields.get(b"agent", b"").decode(), fields[b"key"].decode(errors="replace"))
        return addressed or _head(fields).get("user") == user

    def names_them(fields: dict[bytes, bytes]) -> bool:
        rows = (dict(zip(LOG_COLUMNS, row, strict=False)) for row in orjson.loads(fields[b"rows"]))
        named = (key for row in rows for key in (row["key"], (row.get("sender") or "").partition("/")[2]))
        return any(split_key(key)[0] == user for key in named)

    await _purge(connection, keys.dead, is_theirs)
    await _purge(connection, keys.handled, names_them)
    async for topic in logs.topics(connection.broker):
        await _purge(connection, keys.topic_log(topic), is_theirs)

    async for key in users.kept_answer_keys(connection.broker, user):
        await submit(partial(Batch.delete, key=key))
    await submit(partial(Batch.delete, key=keys.kept_for(user)))


async def _forget_instance(connection: Connection, agent: AgentInfo, directory: Directory, key: str) -> None:
    """Remove a user's instance. Its worker does that, if it has one, since it may cache the state."""
    if not await _control(connection, agent, directory, key, FORGET):
        await connection.writer.submit(partial(_drop_state, agent, key))


async def _control(
    connection: Connection, agent: AgentInfo, directory: Directory, key: str, name: str
) -> bool:
    identity, head, body = connection.compose(agent.id, RawMessage(name, None), None)
    head["control"] = "forget"
    return await send_and_wait(
        connection, agent, directory, identity, head, lambda batch: batch.deliver(agent.id, key, head, body)
    )


def _drop_state(agent: AgentInfo, key: str, batch: Batch) -> None:
    remove_instance(agent.id, partition_of(key, agent.partitions), key, batch, agent)


def _drop_delayed(timer_id: str, conversation: str, batch: Batch) -> None:
    batch.remove_timer(timer_id)
    batch.drop_member(batch.keys.delayed(conversation), timer_id)


def _head(fields: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(orjson.loads(fields[b"head"]))
    except (ValueError, TypeError):
        return {}


async def _purge(
    connection: Connection, stream: str, unwanted: Callable[[dict[bytes, bytes]], bool], until: bytes = b"+"
) -> None:
    async for page in logs.pages(connection.broker, stream, whole=False, until=until):
        if entry_ids := [entry_id for entry_id, fields in page if unwanted(as_dict(fields))]:
            await connection.writer.submit(partial(_remove_entries, stream, entry_ids))


def _remove_entries(stream: str, entry_ids: list[bytes], batch: Batch) -> None:
    batch.remove_entries(stream, entry_ids)
