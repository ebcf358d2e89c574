"""The context that handlers get: `sending.py`, `telling.py`, `waiting.py`, and on top, dialogues."""

import asyncio
from typing import Any

import orjson

from guild.core.codec import plain_json
from guild.core.dialogues import BoundDialogue, DialogueProtocol, Node, Role
from guild.core.durations import Duration, milliseconds
from guild.core.errors import DefinitionError, DialogueClosed, DialogueError, StaleMove
from guild.core.ids import AgentId, check_name
from guild.core.messages import DATA, decode, encode
from guild.core.protocols import Protocol
from guild.core.sessions import Move, Session, SessionRecord, after_move, choose_edge, other
from guild.handling.sending import change_conversation
from guild.handling.waiting import WaitingContext
from guild.journal import values
from guild.journal.journal import Outcome, write_outcome
from guild.journal.replay import Entry
from guild.outbound.batch import Batch


class HandlerContext(WaitingContext):
    _session: Session | None = None

    async def broadcast(self, protocol: Protocol | str, message: object) -> list[AgentId]:
        if isinstance(protocol, BoundDialogue):
            return [session.peer for session in await self.start_dialogues(protocol, message)]
        recipients = await self._speakers(protocol, message)
        for recipient in recipients:
            await self.send(recipient, message)
        return recipients

    @property
    def dialogue(self) -> Session:
        if self._session is None:
            raise DialogueError(
                "This message is not a move in a dialogue. Use ctx.start_dialogue() or ctx.resume_dialogue()."
            )
        return self._session

    async def enter_dialogue(self) -> None:
        move = self._head["move"]
        dialogue = self._run.instance.host.blueprint.protocols.get(move["dialogue"])
        session = _Session(
            self, dialogue, move["session"], move["to"], AgentId.from_str(self._head["sender"])
        )
        record = await self._read_record(move["session"])
        session.stands_at(record.node if record else move["node"], is_open=bool(record and record.open))
        self._session = session

    async def start_dialogue(
        self, dialogue: DialogueProtocol, to: AgentId | str, message: object, *, idle: Duration | None = None
    ) -> Session:
        run = self._run
        if not isinstance(dialogue, BoundDialogue):
            raise DefinitionError(f"{dialogue!r} has no messages yet. Use the result of its bind().")
        peer = await self._address(to)
        if str(peer) == run.instance.address:
            raise DialogueError(f"{peer} cannot hold a dialogue with itself. Name another instance.")
        opening = SessionRecord(
            dialogue=dialogue.name,
            sides={"initiator": run.instance.address, "responder": str(peer)},
            idle_ms=milliseconds(self._settings.dialogue_idle if idle is None else idle),
            user=self.user_id,
        )
        choose_edge(dialogue, opening, "initiator", 0, type(message))
        entry, new = await self._recall(
            "start_dialogue", f"{dialogue.name} with {peer}", values.digest_of(message)
        )
        if new:
            await self._check_peer(dialogue, peer)
        session = _Session(self, dialogue, self._id_of(entry.slot), "initiator", peer)
        await self.move(session, entry, message, opening)
        return session

    async def _check_peer(self, dialogue: BoundDialogue, peer: AgentId) -> None:
        catalog = self._run.tenure.catalog
        for _ in range(2):
            spoken = {each.name: each.digest for each in catalog.directory[peer.type].protocols}
            if spoken.get(dialogue.name) == dialogue.digest:
                return
            await catalog.refresh()
        problem = "speaks another form of" if dialogue.name in spoken else "does not speak"
        raise DialogueError(
            f"{peer.type} {problem} {dialogue.name!r}. Use the same bound dialogue on both sides."
        )

    async def start_dialogues(
        self, dialogue: DialogueProtocol, message: object, *, idle: Duration | None = None
    ) -> list[Session]:
        peers = await self._speakers(dialogue, message)
        return await asyncio.gather(
            *(self.start_dialogue(dialogue, peer, message, idle=idle) for peer in peers)
        )

    async def resume_dialogue(self, id: str) -> Session:
        instance, session_id = self._run.instance, check_name(id, "session id")
        record = await self._read_record(session_id)
        if record is None:
            raise DialogueClosed(f"The session {session_id} has expired, or never existed.")
        role = next((role for role, side in record.sides.items() if side == instance.address), None)
        if role is None:
            raise DialogueError(f"{instance.address} is not a side of the session {session_id}.")
        dialogue = instance.host.blueprint.protocols.get(record.dialogue)
        session = _Session(self, dialogue, session_id, role, AgentId.from_str(record.sides[other(role)]))
        session.stands_at(record.node, is_open=record.open)
        return session

    async def _read_record(self, session_id: str) -> SessionRecord | None:
        tenure = self._run.tenure

        async def look() -> str:
            return str(
                (await tenure.broker.call("HGET", tenure.keys.session(session_id), "record") or b"").decode()
            )

        written = await self._remember("session", session_id, look)
        return SessionRecord.model_validate_json(written) if written else None

    async def read_moves(self, session_id: str) -> Any:
        tenure = self._run.tenure

        async def look() -> list[Any]:
            return list(
                map(orjson.loads, await tenure.broker.call("LRANGE", tenure.keys.moves(session_id), 0, -1))
            )

        return await self._remember("history", session_id, look)

    async def send_move(self, session: "_Session", message: object) -> None:
        entry, _ = await self._recall("move", session.id, values.digest_of(type(message).__name__, message))
        await self.move(session, entry, message, None)

    async def move(
        self, session: "_Session", entry: Entry, message: object, opening: SessionRecord | None
    ) -> None:
        """Check a move against the shared record, and make it only if that record is still the same."""
        journal = self._journal
        while entry.slot not in journal.outcomes:
            try:
                with journal.busy():
                    await self._try_move(session, entry, message, opening)
            except DialogueError as error:
                journal.add(entry)
                journal.settle(entry, values.RAISED, values.write_error(error))
                if isinstance(error, DialogueClosed | StaleMove):
                    # Losing a race is nobody's mistake, so what the handler did before it stands.
                    await self._checkpoint(await self._state(), None)
        outcome = await journal.outcome(entry)
        if outcome.name == values.RAISED:
            with self._blaming(entry):
                refusal = values.read_error(outcome.body)
                session.open = session.open and not isinstance(refusal, DialogueClosed)
                raise refusal
        node, is_open = orjson.loads(outcome.body)
        session.stands_at(node, is_open=is_open)

    async def _try_move(
        self, session: "_Session", entry: Entry, message: object, opening: SessionRecord | None
    ) -> None:
        tenure, journal, dialogue, role = self._run.tenure, self._journal, session.bound, session.role
        key, (name, body) = tenure.keys.session(session.id), encode(message, self._settings)
        written, seen = b"", 0
        if opening is None:
            await tenure.committer.drain()
            written, stored_seen = await tenure.broker.call("HMGET", key, "record", f"seen:{role}")
            if written is None:
                raise DialogueClosed(
                    f"This session of {dialogue.name!r} has expired, so {name} was not sent."
                )
            incoming = self._head.get("move")
            seen = max(
                int(stored_seen or 0),
                incoming["number"] if incoming and incoming["session"] == session.id else 0,
            )
        before = opening or SessionRecord.model_validate_json(written)
        edge = choose_edge(dialogue, before, role, seen, type(message))
        after = after_move(dialogue, before, role, edge)
        head = self._child(self._id_of(entry.slot), name)
        if before.user != self.user_id:
            # A session belongs to the user in whose conversation it was opened, whoever prompts a move.
            change_conversation(head, head["id"], before.user)
        head["move"] = {
            "session": session.id,
            "dialogue": dialogue.name,
            "edge": edge.name,
            "number": after.moves,
            "node": edge.target.name,
            "to": other(role),
        }
        outcome = Outcome(tenure.clock.now_ms(), DATA, plain_json([after.node, after.open]))
        logged = orjson.dumps([after.moves, edge.name, role, head["sender"], body.decode()])
        guard = 0

        def make_move(batch: Batch) -> None:
            nonlocal guard
            with batch.if_equal(key, "record", written) as guard:
                batch.put(key, "record", after.model_dump_json())
                batch.stamp(key, "active")
                batch.push(batch.keys.moves(session.id), logged, batch.settings.dialogue_history)
                batch.deliver(session.peer.type, session.peer.key, head, body)
                batch.put(journal.key, f"o{entry.slot}", write_outcome(outcome))
                if opening:
                    batch.schedule(f"session:{session.id}", opening.idle_ms, "session", session=session.id)

        failed_guards = await self._checkpoint(await self._state(), entry, make_move)
        if str(guard) not in failed_guards:
            journal.outcomes[entry.slot] = outcome
        elif opening:
            raise DialogueError(f"The session {session.id} exists already.")


class _Session(Session):
    def __init__(
        self, ctx: HandlerContext, dialogue: Protocol | None, session_id: str, role: Role, peer: AgentId
    ) -> None:
        self.id = session_id
        self.role = role
        self.peer = peer
        self._ctx = ctx
        self._dialogue = dialogue

    @property
    def bound(self) -> BoundDialogue:
        if not isinstance(self._dialogue, BoundDialogue):
            raise DefinitionError("This agent does not know the session's dialogue. List it in `protocols`.")
        return self._dialogue

    def stands_at(self, node: str | None, *, is_open: bool) -> None:
        nodes = self._dialogue.pattern.nodes if isinstance(self._dialogue, BoundDialogue) else ()
        self.state = next((each for each in nodes if each == node), None) or Node(str(node))
        self.open = is_open

    async def history(self) -> list[Move]:
        classes = self.bound.messages
        return [
            Move(
                number, edge, by, AgentId.from_str(sender), decode(classes.get(edge, Any), "", body.encode())
            )
            for number, edge, by, sender, body in await self._ctx.read_moves(self.id)
        ]

    async def send(self, message: object) -> None:
        await self._ctx.send_move(self, message)

    def __repr__(self) -> str:
        return f"<Session {self.id} with {self.peer} at {self.state}>"
