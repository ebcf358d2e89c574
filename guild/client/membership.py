"""Changes to a live guild: subscriptions, and the removal of an agent."""

from functools import partial

import orjson
from pydantic import ValidationError

from guild.client.connection import Connection
from guild.core.codec import explain
from guild.core.directory import AgentInfo, Directory, Subscription
from guild.core.errors import InvalidValue
from guild.handling.undo import UNDONE, discard_journal, send_compensations
from guild.journal.entries import Entry as JournalEntry
from guild.outbound.batch import Batch
from guild.outbound.catalog import Edit
from guild.streams.broker import Broker, Entry, as_dict
from guild.streams.commands import instances, logs

_Journal = tuple[str, list[JournalEntry]]


async def subscribe(connection: Connection, agent: str, topic: str, key: str | None) -> None:
    try:
        subscription = Subscription(topic=topic, key=key)
    except ValidationError as error:
        raise InvalidValue(explain(error)) from None

    def add(directory: Directory, edit: Edit) -> None:
        info = directory[agent]
        lists = {
            name: tuple(dict.fromkeys((*getattr(info, name), subscription)))
            for name in ("topics", "added_topics")
        }
        edit.agents[agent] = info.model_copy(update=lists)

    await connection.catalog.update(add)


async def unsubscribe(connection: Connection, agent: str, topic: str) -> None:
    def drop(directory: Directory, edit: Edit) -> None:
        info = directory[agent]
        lists = {
            name: tuple(each for each in getattr(info, name) if each.topic != topic)
            for name in ("topics", "added_topics")
        }
        edit.agents[agent] = info.model_copy(update=lists)

    await connection.catalog.update(drop)


async def remove(connection: Connection, agent: str, *, force: bool) -> None:
    keys, catalog = connection.keys, connection.catalog

    def retire(directory: Directory, edit: Edit) -> None:
        if force and agent not in directory and agent in edit.about.retired:
            return  # An earlier call was cut off. Go on from there.
        info = edit.about.retired[agent] = directory[agent].model_copy(update={"handlers": ()})
        edit.agents[agent] = None
        refusal = f"{agent!r} has unfinished messages. Let it finish, or force it: they become dead letters."
        if not force:
            edit.must_be_empty = {keys.name_of(keys.inbox(agent, n)): refusal for n in range(info.partitions)}

    await catalog.update(retire)
    # Only in the first shard are the check and the change one step, so a message may have slipped in.
    if info := catalog.about.retired.get(agent):
        for shard in connection.shards if force else connection.shards[1:]:
            for number in range(info.partitions):
                await _dead_letter_partition(shard, info, number)


async def _dead_letter_partition(connection: Connection, agent: AgentInfo, number: int) -> None:
    broker, keys = connection.broker, connection.keys
    inbox, progress = keys.inbox(agent.id, number), keys.progress(agent.id, number)

    def move_to_dead_letters(entries: list[Entry], journals: dict[bytes, _Journal], batch: Batch) -> None:
        for entry_id, flat in entries:
            key, head, body = (as_dict(flat).get(name, b"") for name in (b"key", b"head", b"body"))
            journal_id, calls = journals.get(entry_id, ("", []))
            with batch.if_taken(inbox, entry_id.decode()):
                error = f"The agent {agent.id!r} was removed. Add it again, and retry this dead letter."
                mark = UNDONE if any(call.undo for call in calls) else b""
                batch.add_dead_letter(
                    agent.id, key, head, body, reason="unknown_agent", error=error, journal=mark
                )
                if journal_id:
                    send_compensations(calls, batch)
                    discard_journal(journal_id, calls, batch)

    async for page in logs.pages(broker, inbox, whole=True):
        entry_ids = [entry_id for entry_id, _ in page]
        records = await instances.progress(broker, agent.id, number, entry_ids) if page else []
        journals = {
            entry_id: (journal_id, await _calls_in(broker, journal_id))
            for entry_id, record in zip(entry_ids, records, strict=True)
            if record and (journal_id := orjson.loads(record)["journal"])
        }
        await connection.writer.submit(partial(move_to_dead_letters, page, journals))

    def drop_progress(batch: Batch) -> None:
        batch.delete(progress)
        batch.drop(
            keys.schedule, *[f"tick:{agent.id}.{method}" for method in (*agent.periods, *(agent.crons or ()))]
        )

    await connection.writer.submit(drop_progress)


async def _calls_in(broker: Broker, journal_id: str) -> list[JournalEntry]:
    fields = await instances.journal(broker, journal_id)
    return [
        JournalEntry.from_fields(value, fields.get(b"x" + field[1:]))
        for field, value in fields.items()
        if field[:1] == b"e"
    ]
