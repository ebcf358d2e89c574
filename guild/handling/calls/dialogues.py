"""The calls that open a dialogue's session, find it again, and make moves in it.

Both sides share one record of the session in Redis. A move is checked against that record, and is
committed only if the record is still the same.

The record is in the responder's shard. An initiator in another shard commits its move to an outbox, has it
carried, and then looks for the move's *receipt* beside the record. A later run looks there too.
"""

import asyncio
from collections.abc import Iterable
from typing import Any

import orjson

from guild.core.codec import plain_json
from guild.core.dialogues import BoundDialogue, DialogueProtocol, Node, Role
from guild.core.durations import Duration, milliseconds
from guild.core.envelope import SessionMove
from guild.core.errors import DefinitionError, DialogueClosed, DialogueError, StaleMove
from guild.core.ids import AgentId, check_name
from guild.core.messages import DATA, decode, encode
from guild.core.protocols import Protocol
from guild.core.sessions import Move, Session, SessionRecord, after_move, choose_edge, other
from guild.core.shards import shard_of
from guild.handling.calls.asking import speakers
from guild.handling.calls.cancelling import cancelled_in_turn
from guild.handling.checkpoints import Checkpoints
from guild.handling.outbox import change_conversation
from guild.journal import values
from guild.journal.entries import Entry, Outcome
from guild.outbound.batch import Batch
from guild.outbound.catalog import Catalog


async def enter(checkpoints: Checkpoints) -> Session:
    """The session in which the message in hand is a move."""
    head = checkpoints.delivery.head
    move, peer = head["move"], AgentId.from_str(head["sender"])
    dialogue = checkpoints.instance.actor.blueprint.protocols.get(move["dialogue"])
    session = _Session(checkpoints, dialogue, move["session"], move["to"], peer)
    record = await _read_record(checkpoints, session.id, [session._shard])
    session._stands_at(record.node if record else move["node"], is_open=bool(record and record.open))
    return session


@cancelled_in_turn
async def start(
    checkpoints: Checkpoints,
    dialogue: DialogueProtocol,
    to: AgentId | str,
    message: object,
    idle: Duration | None,
) -> Session:
    outbox = checkpoints.outbox
    if not isinstance(dialogue, BoundDialogue):
        raise DefinitionError(f"{dialogue!r} has no messages yet. Use the result of its bind().")
    peer = await outbox.resolve(to)
    if str(peer) == outbox.address:
        raise DialogueError(f"{peer} cannot hold a dialogue with itself. Name another instance.")
    opening = SessionRecord(
        dialogue=dialogue.name,
        sides={"initiator": outbox.address, "responder": str(peer)},
        idle_ms=milliseconds(outbox.settings.dialogue_idle if idle is None else idle),
        user=outbox.head.get("user"),
    )
    choose_edge(dialogue, opening, "initiator", 0, type(message))
    entry, new = await checkpoints.recall(
        "start_dialogue", f"{dialogue.name} with {peer}", values.digest_of(message)
    )
    if new:
        await _check_peer(checkpoints.services.catalog, dialogue, peer)
    session = _Session(checkpoints, dialogue, outbox.id_of(entry.slot), "initiator", peer)
    await session._move(entry, message, opening, new=new)
    return session


async def start_with_all(
    checkpoints: Checkpoints, dialogue: DialogueProtocol, message: object, idle: Duration | None
) -> list[Session]:
    peers = await speakers(checkpoints, dialogue, message)
    return await asyncio.gather(*(start(checkpoints, dialogue, peer, message, idle) for peer in peers))


async def resume(checkpoints: Checkpoints, session_id: str) -> Session:
    instance = checkpoints.instance
    everywhere = range(checkpoints.services.reads.shards)
    record = await _read_record(checkpoints, check_name(session_id, "session id"), everywhere)
    if record is None:
        raise DialogueClosed(f"The session {session_id} has expired, or never existed.")
    role = next((role for role, side in record.sides.items() if side == instance.address), None)
    if role is None:
        raise DialogueError(f"{instance.address} is not a side of the session {session_id}.")
    dialogue = instance.actor.blueprint.protocols.get(record.dialogue)
    session = _Session(checkpoints, dialogue, session_id, role, AgentId.from_str(record.sides[other(role)]))
    session._stands_at(record.node, is_open=record.open)
    return session


@cancelled_in_turn
async def _send(checkpoints: Checkpoints, session: "_Session", message: object) -> None:
    entry, new = await checkpoints.recall(
        "move", session.id, values.digest_of(type(message).__name__, message)
    )
    await session._move(entry, message, None, new=new)


async def _check_peer(catalog: Catalog, dialogue: BoundDialogue, peer: AgentId) -> None:
    for _ in range(2):
        spoken = {each.name: each.digest for each in catalog.directory[peer.type].protocols}
        if spoken.get(dialogue.name) == dialogue.digest:
            return
        await catalog.refresh()
    problem = "speaks another form of" if dialogue.name in spoken else "does not speak"
    raise DialogueError(
        f"{peer.type} {problem} {dialogue.name!r}. Use the same bound dialogue on both sides."
    )


async def _read_record(
    checkpoints: Checkpoints, session_id: str, shards: Iterable[int]
) -> SessionRecord | None:
    async def look() -> str:
        reads = [checkpoints.services.reads.session_fields(shard, session_id, "record") for shard in shards]
        for read in asyncio.as_completed(reads):
            if record := (await read)[0]:
                return record.decode()
        return ""

    written = await checkpoints.remember("session", session_id, look)
    return SessionRecord.model_validate_json(written) if written else None


class _Session(Session):
    def __init__(
        self, checkpoints: Checkpoints, dialogue: Protocol | None, session_id: str, role: Role, peer: AgentId
    ) -> None:
        self.id = session_id
        self.role = role
        self.peer = peer
        self._checkpoints = checkpoints
        self._dialogue = dialogue
        self._responder = peer if role == "initiator" else AgentId.from_str(checkpoints.instance.address)
        self._shard = shard_of(self._responder.key, checkpoints.services.reads.shards)

    def __repr__(self) -> str:
        return f"<Session {self.id} with {self.peer} at {self.state}>"

    async def history(self) -> list[Move]:
        async def look() -> list[Any]:
            return list(map(orjson.loads, await self._checkpoints.services.reads.moves(self._shard, self.id)))

        classes = self._bound.messages
        return [
            Move(
                number, edge, by, AgentId.from_str(sender), decode(classes.get(edge, Any), "", body.encode())
            )
            for number, edge, by, sender, body in await self._checkpoints.remember("history", self.id, look)
        ]

    async def send(self, message: object) -> None:
        await _send(self._checkpoints, self, message)

    @property
    def _bound(self) -> BoundDialogue:
        if not isinstance(self._dialogue, BoundDialogue):
            raise DefinitionError("This agent does not know the session's dialogue. List it in `protocols`.")
        return self._dialogue

    def _stands_at(self, node: str | None, *, is_open: bool) -> None:
        nodes = self._dialogue.pattern.nodes if isinstance(self._dialogue, BoundDialogue) else ()
        self.state = next((each for each in nodes if each == node), None) or Node(str(node))
        self.open = is_open

    async def _move(self, entry: Entry, message: object, opening: SessionRecord | None, *, new: bool) -> None:
        checkpoints, journal = self._checkpoints, self._checkpoints.journal
        while entry.slot not in journal.outcomes:
            await journal.until_replayed(entry)
            try:
                with journal.turns.working():
                    if new or not await self._settle_by_receipt(entry):
                        await self._try_move(entry, message, opening)
            except DialogueError as error:
                journal.add(entry)
                journal.settle(entry, values.RAISED, *values.write_error(error, checkpoints.outbox.settings))
                if isinstance(error, DialogueClosed | StaleMove):
                    # Losing a race is nobody's mistake, so what the handler did before it stands.
                    await checkpoints.commit(await checkpoints.snapshot(), None)
        outcome = await journal.outcome(entry)
        if outcome.name == values.RAISED:
            with checkpoints.blaming(entry):
                refusal = values.read_error(outcome.body, outcome.details)
                self.open = self.open and not isinstance(refusal, DialogueClosed)
                raise refusal
        node, is_open = orjson.loads(outcome.body)
        self._stands_at(node, is_open=is_open)

    async def _read(self, *fields: str) -> list[bytes | None]:
        """Fields of the session, once all that this side has done has reached it."""
        services = self._checkpoints.services
        await self._checkpoints.instance.changes.drain()
        if services.courier and self._shard != services.reads.shard:
            await services.courier.persevere(services.reads.shard, self._shard)
        return await services.reads.session_fields(self._shard, self.id, *fields)

    async def _settle_by_receipt(self, entry: Entry) -> bool:
        """Gives the entry its outcome, if its move has been made from another shard."""
        (receipt,) = await self._read(f"made:{entry.slot}")
        message_id, _, outcome = (receipt or b"").partition(b" ")
        if made := message_id.decode() == self._checkpoints.outbox.id_of(entry.slot):
            self._checkpoints.journal.settle(entry, DATA, outcome)
        return made

    async def _look(self, name: str) -> tuple[bytes, int]:
        """The stored record, and the number of the latest move that this side has handled."""
        checkpoints = self._checkpoints
        written, seen = await self._read("record", f"seen:{self.role}")
        if written is None:
            raise DialogueClosed(f"This session of {self._bound.name!r} has expired, so {name} was not sent.")
        incoming = checkpoints.delivery.head.get("move")
        in_hand = incoming["number"] if incoming and incoming["session"] == self.id else 0
        return written, max(int(seen or 0), in_hand)

    async def _try_move(self, entry: Entry, message: object, opening: SessionRecord | None) -> None:
        """Gives the entry its outcome, unless the peer moved first. Then it is worth another try."""
        checkpoints, outbox, dialogue, role = (
            self._checkpoints,
            self._checkpoints.outbox,
            self._bound,
            self.role,
        )
        name, body = encode(message, outbox.settings)
        written, seen = (b"", 0) if opening else await self._look(name)
        before = opening or SessionRecord.model_validate_json(written)
        edge = choose_edge(dialogue, before, role, seen, type(message))
        after = after_move(dialogue, before, role, edge)
        head = outbox.child_head(outbox.id_of(entry.slot), name)
        if before.user != outbox.head.get("user"):
            # A session belongs to the user in whose conversation it was opened, whoever prompts a move.
            change_conversation(head, head["id"], before.user)
        head["move"] = {
            "session": self.id,
            "dialogue": dialogue.name,
            "edge": edge.name,
            "number": after.moves,
            "node": edge.target.name,
            "to": other(role),
        }
        outcome = Outcome(checkpoints.now_ms(), DATA, plain_json([after.node, after.open]))
        move = SessionMove(
            responder=str(self._responder),
            to=str(self.peer),
            before=written.decode(),
            after=after.model_dump_json(),
            logged=orjson.dumps([after.moves, edge.name, role, head["sender"], body.decode()]).decode(),
            idle_ms=before.idle_ms,
        )
        if self._shard != checkpoints.services.reads.shard:
            move["receipt"] = f"made:{entry.slot}", f"{head['id']} {outcome.body.decode()}"
        guard = 0

        def make_move(batch: Batch) -> None:
            nonlocal guard
            guard = batch.make_move(move, head, body, checkpoints.write(outcome.to_fields(entry.slot)))

        failed_guards = await checkpoints.commit(await checkpoints.snapshot(), entry, make_move)
        if "receipt" in move:
            made = await self._settle_by_receipt(entry)
        elif made := str(guard) not in failed_guards:
            checkpoints.journal.resolve(entry, outcome)
        if opening and not made:
            raise DialogueError(f"The session {self.id} exists already.")
