"""`ctx.ask_user` and `ctx.ask_anyone`: put a question to people, and wait for the answer."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any

import orjson
from pydantic_core import to_json

from guild.core.codec import codec_for
from guild.core.durations import Duration, milliseconds
from guild.core.envelope import StoredQuestion, waiting_timers
from guild.core.errors import AskTimeout, Cancelled, InvalidMessage, InvalidValue
from guild.core.ids import check_text
from guild.core.messages import check_size
from guild.core.outcomes import FAILURE, UserAnswer, unwrap
from guild.core.threads import check_user_id
from guild.handling.calls.cancelling import cancelled_in_turn
from guild.handling.calls.screens import user_of
from guild.handling.checkpoints import Checkpoints
from guild.journal.entries import Entry, Outcome
from guild.journal.values import digest_of
from guild.outbound.batch import Batch, Effect, failure_body

_WITHDRAWN = failure_body("cancelled", "The question was withdrawn.")


async def ask_user(
    checkpoints: Checkpoints, text: str, user_id: str | None, expect: Any, timeout: Duration, pauses: bool
) -> Any:
    outbox = checkpoints.outbox
    user, codec, timeout_ms = user_of(outbox, user_id), codec_for(expect), milliseconds(timeout)
    check_size("The question", check_text(text, "question").encode(), outbox.settings)
    asked = text
    while True:
        body = await _ask(checkpoints, user, asked, codec.schema, timeout_ms, pauses)
        try:
            return codec.load(body)
        except InvalidMessage as error:
            # It fitted the JSON Schema, but not a validator that only this worker has.
            asked = f"{text}\n\n{error}"


async def ask_anyone(
    checkpoints: Checkpoints, text: str, user_ids: Iterable[str], expect: Any, timeout: Duration, pauses: bool
) -> UserAnswer[Any]:
    outbox, codec, timeout_ms = checkpoints.outbox, codec_for(expect), milliseconds(timeout)
    check_size("The question", check_text(text, "question").encode(), outbox.settings)
    if isinstance(user_ids, str | bytes) or not isinstance(user_ids, Iterable):
        raise InvalidValue(f'ask_anyone takes a list of user ids, as in ["ann", "bob"], not {user_ids!r}.')
    # They are sorted, since a set has another order in each process.
    texts = dict.fromkeys(sorted(user_of(outbox, check_user_id(each)) for each in user_ids), text)
    if not texts:
        raise InvalidValue("ask_anyone was given nobody to ask. Give at least one user id.")
    while True:
        user, body = await _race(checkpoints, texts, codec.schema, timeout_ms, pauses)
        try:
            return UserAnswer(codec.load(body), user)
        except InvalidMessage as error:
            # That answer has closed everybody's question, so everybody gets a new one.
            texts = dict.fromkeys(texts, text) | {user: f"{text}\n\n{error}"}


async def _race(
    checkpoints: Checkpoints, texts: dict[str, str], schema: dict[str, Any], timeout_ms: int, pauses: bool
) -> tuple[str, bytes]:
    """Ask each user in a branch, and return the first answer. A user who is forgotten leaves `texts`."""
    race, new = await checkpoints.recall("ask_anyone", "", lenient=True)
    if new:
        checkpoints.journal.add(race)
    branches = {
        asyncio.create_task(_ask(checkpoints, user, text, schema, timeout_ms, pauses, race.slot)): user
        for user, text in texts.items()
    }
    timeouts: list[AskTimeout] = []
    try:
        while branches:
            await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
            for branch in [each for each in branches if each.done()]:
                user = branches.pop(branch)
                try:
                    return user, branch.result()
                except AskTimeout as error:
                    timeouts.append(error)
                except Cancelled:
                    del texts[user]
    finally:
        for branch in branches:
            branch.cancel()
        await asyncio.gather(*branches, return_exceptions=True)
    if not timeouts:
        raise Cancelled("Every user who was asked has been forgotten.")
    # With each timeout as a cause, a retry asks each user again.
    waited = f"Waited {timeout_ms / 1000:g} s for any of the {len(timeouts)} users who were asked to answer."
    raise AskTimeout(waited) from ExceptionGroup("Nobody answered.", timeouts)


@cancelled_in_turn
async def _ask(
    checkpoints: Checkpoints,
    user: str,
    text: str,
    schema: dict[str, Any],
    timeout_ms: int,
    pauses: bool,
    race: int | None = None,
) -> bytes:
    checkpoints.outbox.pauses |= pauses
    entry, new = await checkpoints.recall("ask_user", user, digest_of(text))
    if new or _was_withdrawn(checkpoints.journal.outcomes.get(entry.slot)):
        await _open(checkpoints, entry, text, schema, timeout_ms, pauses, race)
    outcome = await _await_answer(checkpoints, entry)
    if outcome.name == FAILURE:
        with checkpoints.blaming(entry):
            unwrap(outcome.name, outcome.body, None)
    return outcome.body


def _was_withdrawn(outcome: Outcome | None) -> bool:
    return outcome is not None and (outcome.name, outcome.body) == (FAILURE, _WITHDRAWN)


async def _open(
    checkpoints: Checkpoints,
    entry: Entry,
    text: str,
    schema: dict[str, Any],
    timeout_ms: int,
    pauses: bool,
    race: int | None,
) -> None:
    """Put the question. One that an earlier run withdrew is put again only if this run still wants it."""
    journal, head, withdrawn = checkpoints.journal, checkpoints.delivery.head, entry.question
    # The commit must be able to write it. An integer beyond 64 bits becomes a float, as readers would see it.
    schema = orjson.loads(to_json(schema))
    await journal.until_replayed(entry)
    state = await checkpoints.snapshot()
    checkpoints.timed_reply(entry, timeout_ms)
    effects: list[Effect] = []
    if withdrawn:
        journal.reopen(entry)
        effects.append(lambda batch: batch.drop(batch.keys.journal(checkpoints.id), f"o{entry.slot}"))
    entry.question = question = StoredQuestion(
        id=str(entry.timer),
        user=entry.target,
        text=text,
        schema=schema,
        conversation=head["conv"],
        asked_at=checkpoints.now_ms(),
        journal=checkpoints.id,
        slot=entry.slot,
        turn=head.get("turn") if entry.target == head.get("user") else None,
    )
    if entry.target == head.get("user") and "thread" in head:
        question["thread"] = head["thread"]
    if pauses or "pauses" in head:
        question["turn"] = head.get("turn")
        question["paused"] = [each for each in waiting_timers(head) if each != question["turn"]]
    if race is not None:
        question["race"] = race
    effects.append(partial(Batch.open_question, question=question, timeout_ms=timeout_ms))
    checkpoints.commit(state, entry, *effects)


async def _await_answer(checkpoints: Checkpoints, entry: Entry) -> Outcome:
    """A question that the handler stops waiting for is withdrawn. One that outlives this run is not."""
    life = checkpoints.life
    try:
        return await checkpoints.journal.outcome(entry)
    except asyncio.CancelledError:
        if entry.question and not (life.failing or life.over or life.interruption):
            checkpoints.save(
                partial(Batch.close_question, question=entry.question, name=FAILURE, body=_WITHDRAWN)
            )
        raise
