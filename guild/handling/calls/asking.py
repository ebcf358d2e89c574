"""The checkpoints that wait for other agents, for the clock, or only for their own commit."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from guild.core.context import Targets
from guild.core.durations import Duration, epoch_ms, milliseconds
from guild.core.envelope import waiting_timers
from guild.core.errors import NoSpeakers
from guild.core.ids import AgentId
from guild.core.messages import DATA, Expected, encode
from guild.core.outcomes import Gathered, unwrap
from guild.core.protocols import Protocol
from guild.core.workflows.requests import expected_for
from guild.handling.calls.cancelling import cancelled_in_turn
from guild.handling.checkpoints import Checkpoints
from guild.handling.outbox import change_conversation, check_cycle
from guild.handling.undo import COMPENSATION
from guild.journal.entries import Entry
from guild.journal.values import digest_of
from guild.outbound import gathering
from guild.outbound.batch import Batch, Effect


async def flush(checkpoints: Checkpoints) -> None:
    await _commit_once(checkpoints, ("flush", "", ""))


async def agree(checkpoints: Checkpoints) -> None:
    reply = checkpoints.delivery.head.get("reply")
    await _commit_once(checkpoints, ("agree", "", ""), lambda batch: batch.agree(reply) if reply else None)


async def compensate(checkpoints: Checkpoints, to: AgentId | str, message: object) -> None:
    outbox = checkpoints.outbox
    (name, body), target = encode(message, outbox.settings), await outbox.resolve(to)

    def keep_message(entry: Entry) -> None:
        head = outbox.child_head(COMPENSATION + outbox.id_of(entry.slot), name)
        change_conversation(head, head["id"], head.get("user"), head.get("thread"))
        entry.undo = {"agent": target.type, "key": target.key, "head": head, "body": body.decode()}

    call = "compensate", f"{name} to {target}", digest_of(message)
    await _commit_once(checkpoints, call, prepare=keep_message)


@cancelled_in_turn
async def _commit_once(
    checkpoints: Checkpoints,
    call: tuple[str, str, str],
    *effects: Effect,
    prepare: Callable[[Entry], None] | None = None,
) -> None:
    entry, new = await checkpoints.recall(*call)
    journal = checkpoints.journal
    if new:
        if prepare:
            prepare(entry)
        with journal.turns.working():
            state = await checkpoints.snapshot()
            journal.settle(entry, DATA, b"null")
            await checkpoints.commit(state, entry, *effects)
    await journal.outcome(entry)


@cancelled_in_turn
async def ask(
    checkpoints: Checkpoints,
    to: AgentId | str,
    message: object,
    expect: Expected,
    timeout: Duration,
    on_agree: Callable[[], object] | None = None,
    pause_timeouts: bool = False,
) -> Any:
    outbox = checkpoints.outbox
    outbox.pauses |= pause_timeouts
    (name, body), timeout_ms = encode(message, outbox.settings), milliseconds(timeout)
    expect = expected_for(message, expect)
    digest, target = digest_of(message), await outbox.resolve(to)
    chain = [*outbox.head.get("chain", ()), outbox.address]
    check_cycle(outbox, chain, target, name)
    entry, new = await checkpoints.recall("ask", f"{name} to {target}", digest)
    if new:
        reply = checkpoints.timed_reply(entry, timeout_ms)
        head = outbox.child_head(reply["id"], name)
        head["reply"], head["ttl"], head["chain"] = reply, timeout_ms, chain
        if outer := waiting_timers(outbox.head):
            head["outer"] = outer
        if pause_timeouts or "pauses" in outbox.head:
            head["pauses"] = True

        def deliver(batch: Batch) -> None:
            batch.time_out_later(reply, f"{target} to answer {name}", outbox.head, timeout_ms, str(target))
            batch.deliver(target.type, target.key, head, body)

        checkpoints.commit(await checkpoints.snapshot(), entry, deliver)
    outcome = await checkpoints.journal.outcome(entry, on_agree)
    with checkpoints.blaming(entry):
        return unwrap(outcome.name, outcome.body, expect)


async def gather(
    checkpoints: Checkpoints,
    targets: Targets,
    message: object,
    expect: Expected,
    timeout: Duration,
    quorum: int | None,
) -> Gathered[Any]:
    encode(message, checkpoints.outbox.settings), milliseconds(timeout)  # A mistake here is not the targets'.
    gathering.refuse_dialogue(targets)
    if isinstance(targets, Protocol | str):
        asked = await speakers(checkpoints, targets, message)
    else:
        asked = [await checkpoints.outbox.resolve(target) for target in gathering.listed(targets)]
    return await gathering.gather(asked, lambda to: ask(checkpoints, to, message, expect, timeout), quorum)


@cancelled_in_turn
async def speakers(checkpoints: Checkpoints, protocol: Protocol | str, message: object) -> list[AgentId]:
    """The other agents that speak a protocol. A replay gets the same ones, whoever has joined since."""
    catalog, own = checkpoints.services.catalog, checkpoints.instance.agent_id
    user, thread = checkpoints.delivery.head.get("user"), checkpoints.delivery.head.get("thread")

    async def look() -> list[str] | str:
        await catalog.refresh()
        try:
            return list(
                map(str, gathering.find_speakers(catalog.directory, protocol, message, user, own, thread))
            )
        except NoSpeakers as error:
            return str(error)

    found = await checkpoints.remember("speakers", getattr(protocol, "name", str(protocol)), look)
    if isinstance(found, str):
        raise NoSpeakers(found)
    return list(map(AgentId.from_str, found))


async def sleep(checkpoints: Checkpoints, duration: Duration) -> None:
    await _sleep(checkpoints, milliseconds(duration), None)


async def sleep_until(checkpoints: Checkpoints, when: datetime) -> None:
    at_ms = epoch_ms(when)
    # The handler's own time says whether this is a pause at all, since it is the same on every run.
    await _sleep(checkpoints, max(at_ms - checkpoints.journal.time_ms, 0), at_ms)


async def _sleep(checkpoints: Checkpoints, duration_ms: int, at_ms: int | None) -> None:
    entry = await pause(checkpoints, "sleep", "", duration_ms, at_ms)
    if duration_ms:
        checkpoints.outbox.slept = entry.timer


@cancelled_in_turn
async def pause(
    checkpoints: Checkpoints, kind: str, target: str, duration_ms: int, at_ms: int | None = None
) -> Entry:
    head = checkpoints.delivery.head
    entry, new = await checkpoints.recall(kind, target)
    if new:
        reply = checkpoints.timed_reply(
            entry, duration_ms if at_ms is None else max(at_ms - checkpoints.now_ms(), 0)
        )
        checkpoints.commit(
            await checkpoints.snapshot(),
            entry,
            lambda batch: batch.answer_later(reply, DATA, b"null", head, duration_ms, at_ms),
        )
    await checkpoints.journal.outcome(entry)
    return entry
