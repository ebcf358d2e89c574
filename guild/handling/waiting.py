"""The calls of a handler's context that are checkpoints: asks, steps, sleeps and questions."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import orjson

from guild.core.codec import codec_for, plain_json
from guild.core.context import ASK_TIMEOUT, QUESTION_TIMEOUT, Targets
from guild.core.durations import Duration, milliseconds
from guild.core.envelope import Reply
from guild.core.errors import DefinitionError, InvalidMessage, NoSpeakers
from guild.core.ids import AgentId, check_text, derive_id
from guild.core.messages import DATA, Expected, check_size, decode, encode, is_message_class, wire_name
from guild.core.outcomes import FAILURE, Gathered, unwrap
from guild.core.protocols import Protocol
from guild.handling.mailbox import Delivery
from guild.handling.sending import in_step
from guild.handling.telling import TellingContext
from guild.journal import values
from guild.journal.journal import Journal, Outcome
from guild.journal.replay import Entry
from guild.journal.values import digest_of
from guild.outbound import gathering
from guild.outbound.batch import Batch, Effect, StoredQuestion, failure_body

T = TypeVar("T")


class WaitingContext(TellingContext):
    @property
    def _journal(self) -> Journal:
        run = self._run
        run.check_alive()
        run.journal = run.journal or Journal(run, self.next_slot)
        return run.journal

    async def _recall(
        self, kind: str, target: str, digest: str = "", *, lenient: bool = False
    ) -> tuple[Entry, bool]:
        """This call's entry, and whether it is new. A new one is not in the journal until it is added."""
        call = Entry(0, kind, target, digest, self._is_root(), lenient)
        journal = self._journal
        branches, replay = journal.branches, journal.replay
        if not call.root and (branch := asyncio.current_task()) and branch not in branches:
            branches[branch] = None
            branch.add_done_callback(branches.pop)
        if entry := await replay.claim(call):
            # A retry may have overwritten the state that its failed run had committed here.
            again = entry.optional and not lenient and replay.caught_up
            if again and (journal.wrote_state or not replay.went_further):
                self._checkpoint(await self._state(), None)
            return entry, False
        call.slot = self._take_slot()
        return call, True

    async def _state(self) -> bytes | None:
        actor = self._run.instance.actor
        assert actor.agent
        return await actor.snapshot(actor.agent)

    def _checkpoint(
        self, state: bytes | None, entry: Entry | None, *effects: Effect, takes: Delivery | None = None
    ) -> asyncio.Future[list[str]]:
        """Queue the commit of the state, the sends so far, a new entry and its effects, all or none."""
        journal = self._journal
        for slot, kind, target, body, root in self._unrecorded:
            journal.add(Entry(slot, kind, target, derive_id(body.decode()), root, lenient=True))
        if entry:
            journal.add(entry)
        if not (self.outbox or journal.made_checkpoint) and journal.replay.went_further:
            # The failed call is being made afresh. The stored state goes with later sends, which stand.
            state = None
        journal.made_checkpoint = True
        journal.wrote_state |= state is not None
        outbox, self.outbox, self._unrecorded, self._queued_bytes = self.outbox, [], [], 0
        return journal.checkpoint(state, [*outbox, *effects], takes)

    def _timed_reply(self, entry: Entry, timeout_ms: int) -> Reply:
        entry.timer, entry.until = self._id_of(entry.slot), self._run.tenure.clock.now_ms() + timeout_ms
        return {"id": entry.timer, "journal": self._journal.id, "slot": entry.slot, "timed": True}

    @contextmanager
    def _blaming(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._journal.blame(error, entry)
            raise

    async def _remember(self, kind: str, target: str, look: Callable[[], Awaitable[Any]]) -> Any:
        """Read something that can change, as JSON data, and get the same from it on every later run."""
        entry, new = await self._recall(kind, target, lenient=True)
        journal = self._journal
        if new:
            with journal.busy():
                body = plain_json(await look())
            journal.add(entry)
            journal.settle(entry, DATA, body)
        return orjson.loads((await journal.outcome(entry)).body)

    async def _speakers(self, protocol: Protocol | str, message: object) -> list[AgentId]:
        catalog, own = self._run.tenure.catalog, self._run.instance.host.agent_id

        async def look() -> list[str] | str:
            await catalog.refresh()
            try:
                return list(
                    map(str, gathering.find_speakers(catalog.directory, protocol, message, self.user_id, own))
                )
            except NoSpeakers as error:
                return str(error)

        found = await self._remember("speakers", getattr(protocol, "name", str(protocol)), look)
        if isinstance(found, str):
            raise NoSpeakers(found)
        return list(map(AgentId.from_str, found))

    async def flush(self) -> None:
        await self._checkpoint_once("flush")

    async def agree(self) -> None:
        reply = self._head.get("reply")
        await self._checkpoint_once("agree", lambda batch: batch.agree(reply) if reply else None)

    async def _checkpoint_once(self, kind: str, *effects: Effect) -> None:
        entry, new = await self._recall(kind, "")
        journal = self._journal
        if new:
            with journal.busy():
                state = await self._state()
                journal.settle(entry, DATA, b"null")
                await self._checkpoint(state, entry, *effects)
        await journal.outcome(entry)

    async def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
    ) -> Any:
        (name, body), timeout_ms = encode(message, self._settings), milliseconds(timeout)
        digest, target = digest_of(message), await self._address(to)
        chain = [*self._head.get("chain", ()), self._run.instance.address]
        self._check_cycle(chain, target)
        entry, new = await self._recall("ask", f"{name} to {target}", digest)
        if new:
            reply = self._timed_reply(entry, timeout_ms)
            head = self._child(reply["id"], name)
            head["reply"], head["ttl"], head["chain"] = reply, timeout_ms, chain

            def ask(batch: Batch) -> None:
                batch.time_out_later(reply, f"{target} to answer {name}", self._head, timeout_ms)
                batch.deliver(target.type, target.key, head, body)

            self._checkpoint(await self._state(), entry, ask)
        outcome = await self._journal.outcome(entry, on_agree)
        with self._blaming(entry):
            return unwrap(outcome.name, outcome.body, expect)

    async def gather(
        self,
        targets_or_protocol: Targets,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        quorum: int | None = None,
    ) -> Gathered[Any]:
        encode(message, self._settings), milliseconds(timeout)  # A mistake here is not the targets'.
        gathering.refuse_dialogue(targets := targets_or_protocol)
        if isinstance(targets, Protocol | str):
            asked = await self._speakers(targets, message)
        else:
            asked = [await self._address(target) for target in gathering.listed(targets)]
        return await gathering.gather(
            asked, lambda target: self.ask(target, message, expect=expect, timeout=timeout), quorum
        )

    async def sleep(self, duration: Duration) -> None:
        duration_ms = milliseconds(duration)
        entry, new = await self._recall("sleep", "")
        if new:
            reply = self._timed_reply(entry, duration_ms)
            self._checkpoint(
                await self._state(),
                entry,
                lambda batch: batch.answer_later(reply, DATA, b"null", self._head, duration_ms),
            )
        await self._journal.outcome(entry)
        if duration_ms:
            self._slept = entry.timer

    async def step(self, name: str, fn: Callable[..., Any], *args: Any) -> Any:
        journal = self._journal
        if not callable(fn):
            raise DefinitionError(
                f"The step {name!r} needs a function, not its result: ctx.step(name, fn, *args)."
            )
        if check_text(name, "step name") in journal.step_names:
            raise DefinitionError(f"The step name {name!r} was used before in this handler. Number them.")
        journal.step_names.add(name)
        entry, new = await self._recall("step", name, digest_of(*args))
        raised = None
        if entry.slot not in journal.outcomes:
            with journal.busy():
                if not new:
                    await journal.replay.catch_up(entry.slot)
                # Nothing reaches the outside world until Redis has confirmed that this run is still wanted.
                await self._checkpoint(await self._state(), entry if new else None)
                raised = await self._run_step(entry, fn, args)
        outcome = await journal.outcome(entry)
        with self._blaming(entry):
            if outcome.name == values.RAISED:
                raise raised or values.read_error(outcome.body)
            return values.read_result(fn, outcome.name, outcome.body)

    async def _run_step(
        self, entry: Entry, fn: Callable[..., Any], args: tuple[Any, ...]
    ) -> Exception | None:
        run, journal, raised = self._run, self._journal, None
        if run.interruption:
            raise asyncio.CancelledError
        journal.running_steps.add(ended := run.tenure.loop.create_future())
        token = in_step.set(entry.target)
        try:
            result = fn(*args) if inspect.iscoroutinefunction(fn) else await _in_thread(fn, args)
            result = await result if inspect.isawaitable(result) else result
            journal.settle(entry, *values.write_result(fn, result, self._settings))
        except Exception as error:
            journal.settle(entry, values.RAISED, values.write_error(raised := error))
        finally:
            in_step.reset(token)
            journal.running_steps.remove(ended)
            ended.set_result(None)
            if run.interruption == "superseded":
                run.interrupt("superseded")
        if raised is None:
            if run.failing and not run.over:
                journal.save_outcome(entry)
            await self._checkpoint(await self._state(), None)
        return raised

    async def wait_for(
        self, cls: type[T], *, match: Callable[..., bool] | None = None, timeout: Duration = ASK_TIMEOUT
    ) -> T:
        if not is_message_class(cls):
            raise DefinitionError(f"wait_for takes a message class, not {cls!r}.")
        name, timeout_ms, journal = wire_name(cls), milliseconds(timeout), self._journal
        extra = (self,) if match and _required_parameters(match) > 1 else ()

        def wanted(delivery: Delivery) -> bool:
            head = delivery.head
            if head["type"] != name or head.keys() & {"reply", "move", "control"} or delivery.verdict:
                return False
            try:
                message = decode(cls, name, delivery.body)
            except InvalidMessage:
                return False
            return head["conv"] not in self._run.tenure.cancelled and (not match or match(message, *extra))

        entry, new = await self._recall("wait_for", name)
        if new:
            reply, awaited = self._timed_reply(entry, timeout_ms), f"a {name} at {self._run.instance.address}"
            self._checkpoint(
                await self._state(),
                entry,
                lambda batch: batch.time_out_later(reply, awaited, self._head, timeout_ms),
            )
        elif entry.slot not in journal.handed_back:
            found = journal.outcomes.get(entry.slot)
            if found is None or found.name == FAILURE:  # The timer of a cancelled wait still fires.
                await journal.replay.catch_up(entry.slot)
        await self._take_message(entry, wanted)
        outcome = await journal.outcome(entry)
        with self._blaming(entry):
            message: T = unwrap(outcome.name, outcome.body, cls)
            return message

    async def _take_message(self, entry: Entry, wanted: Callable[[Delivery], bool]) -> None:
        """Return once the entry has an outcome: a message from the mailbox, or its timeout."""
        instance, journal, searched = self._run.instance, self._journal, self._run.delivery.entry_id
        news = asyncio.Event()
        instance.arrivals.append(news)
        try:
            while entry.slot not in journal.handed_back:
                news.clear()
                outcome = journal.outcomes.get(entry.slot)
                if outcome and outcome.name != FAILURE:
                    return
                if outcome:
                    # The timer may have fired while nobody had read a message that came in time.
                    await instance.partition.catch_up(outcome.at_ms)
                found, searched = await instance.search(wanted, searched)
                if found and not (outcome and found.arrived_ms > outcome.at_ms):
                    state = await self._state()
                    if not found.finished:
                        self._run.check_alive()
                        instance.mailbox.remove(found)
                        found.finished = True
                        journal.settle(entry, found.head["type"], found.body)
                        self._checkpoint(
                            state, None, lambda batch: batch.remove_timer(str(entry.timer)), takes=found
                        )
                elif outcome:
                    return
                elif entry.slot not in journal.outcomes:
                    await journal.wait(entry, news)
        finally:
            instance.arrivals.remove(news)

    async def ask_user(
        self,
        text: str,
        *,
        user_id: str | None = None,
        expect: Any = str,
        timeout: Duration = QUESTION_TIMEOUT,
    ) -> Any:
        user, codec, timeout_ms = self._user(user_id), codec_for(expect), milliseconds(timeout)
        check_size("The question", check_text(text, "question").encode(), self._settings)
        asked = text
        while True:
            entry, new = await self._recall("ask_user", user, digest_of(asked))
            if new:
                entry.question = question = StoredQuestion(
                    id=self._timed_reply(entry, timeout_ms)["id"],
                    user=user,
                    text=asked,
                    schema=codec.schema,
                    conversation=self._head["conv"],
                    asked_at=self._run.tenure.clock.now_ms(),
                    journal=self._journal.id,
                    slot=entry.slot,
                    turn=self._head.get("turn") if user == self.user_id else None,
                )
                self._checkpoint(
                    await self._state(),
                    entry,
                    partial(Batch.open_question, question=question, timeout_ms=timeout_ms),
                )
            outcome = await self._await_answer(entry)
            if outcome.name == FAILURE:
                with self._blaming(entry):
                    unwrap(outcome.name, outcome.body, None)
            try:
                return codec.load(outcome.body)
            except InvalidMessage as error:
                # It fitted the JSON Schema, but not a validator that only this worker has.
                asked = f"{text}\n\n{error}"

    async def _await_answer(self, entry: Entry) -> Outcome:
        """A question that the handler stops waiting for is withdrawn. One that outlives this run is not."""
        run = self._run
        try:
            return await self._journal.outcome(entry)
        except asyncio.CancelledError:
            if entry.question and not (run.failing or run.over or run.interruption):
                body = failure_body("cancelled", "The question was withdrawn.")
                withdraw = partial(Batch.close_question, question=entry.question, name=FAILURE, body=body)
                run.tenure.committer.add(run.change([withdraw]))
            raise


def _required_parameters(function: Callable[..., Any]) -> int:
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values())


def _in_thread(fn: Callable[..., Any], args: tuple[Any, ...]) -> asyncio.Future[Any]:
    """A thread of its own, so that steps never queue for a pool, and a stuck one cannot stop an exit."""
    future: Future[Any] = Future()
    context = contextvars.copy_context()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(context.run(fn, *args))
            except StopIteration as error:
                future.set_exception(RuntimeError(f"The step raised {error!r}."))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=call, name="guild-step", daemon=True).start()
    return asyncio.wrap_future(future)
