"""`ctx.ask_user`: puts a question to a person, and waits for the answer."""

import asyncio
from functools import partial
from typing import Any

from guild.core.codec import codec_for
from guild.core.durations import Duration, milliseconds
from guild.core.envelope import StoredQuestion
from guild.core.errors import InvalidMessage
from guild.core.ids import check_text, derive_id
from guild.core.messages import check_size
from guild.core.outcomes import FAILURE, unwrap
from guild.handling.calls.cancelling import cancelled_in_turn
from guild.handling.calls.screens import user_of
from guild.handling.checkpoints import Checkpoints
from guild.journal.entries import Entry, Outcome
from guild.journal.values import digest_of
from guild.outbound.batch import Batch, Effect, failure_body

_WITHDRAWN = failure_body("cancelled", "The question was withdrawn.")


@cancelled_in_turn
async def ask_user(
    checkpoints: Checkpoints, text: str, user_id: str | None, expect: Any, timeout: Duration
) -> Any:
    outbox = checkpoints.outbox
    user, codec, timeout_ms = user_of(outbox, user_id), codec_for(expect), milliseconds(timeout)
    check_size("The question", check_text(text, "question").encode(), outbox.settings)
    asked = text
    while True:
        entry, new = await checkpoints.recall("ask_user", user, digest_of(asked))
        if new or _was_withdrawn(checkpoints.journal.outcomes.get(entry.slot)):
            await _open(checkpoints, entry, asked, codec.schema, timeout_ms)
        outcome = await _await_answer(checkpoints, entry)
        if outcome.name == FAILURE:
            with checkpoints.blaming(entry):
                unwrap(outcome.name, outcome.body, None)
        try:
            return codec.load(outcome.body)
        except InvalidMessage as error:
            # It fitted the JSON Schema, but not a validator that only this worker has.
            asked = f"{text}\n\n{error}"


def _was_withdrawn(outcome: Outcome | None) -> bool:
    return outcome is not None and (outcome.name, outcome.body) == (FAILURE, _WITHDRAWN)


async def _open(
    checkpoints: Checkpoints, entry: Entry, text: str, schema: dict[str, Any], timeout_ms: int
) -> None:
    """Put the question. One that an earlier run withdrew is put again only if this run still wants it."""
    journal, head, withdrawn = checkpoints.journal, checkpoints.delivery.head, entry.question
    await journal.until_replayed(entry)
    state = await checkpoints.snapshot()
    checkpoints.timed_reply(entry, timeout_ms)
    effects: list[Effect] = []
    if withdrawn:
        entry.timer = derive_id(f"{withdrawn['id']} again")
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
