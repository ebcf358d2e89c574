"""`ctx.ask_user`: puts a question to a person, and waits for the answer."""

import asyncio
from functools import partial
from typing import Any

from guild.core.codec import codec_for
from guild.core.durations import Duration, milliseconds
from guild.core.envelope import StoredQuestion
from guild.core.errors import InvalidMessage
from guild.core.ids import check_text
from guild.core.messages import check_size
from guild.core.outcomes import FAILURE, unwrap
from guild.handling.calls.screens import user_of
from guild.handling.checkpoints import Checkpoints
from guild.journal.entries import Entry, Outcome
from guild.journal.values import digest_of
from guild.outbound.batch import Batch, failure_body


async def ask_user(
    checkpoints: Checkpoints, text: str, user_id: str | None, expect: Any, timeout: Duration
) -> Any:
    outbox, head = checkpoints.outbox, checkpoints.delivery.head
    user, codec, timeout_ms = user_of(outbox, user_id), codec_for(expect), milliseconds(timeout)
    check_size("The question", check_text(text, "question").encode(), outbox.settings)
    asked = text
    while True:
        entry, new = await checkpoints.recall("ask_user", user, digest_of(asked))
        if new:
            entry.question = question = StoredQuestion(
                id=checkpoints.timed_reply(entry, timeout_ms)["id"],
                user=user,
                text=asked,
                schema=codec.schema,
                conversation=head["conv"],
                asked_at=checkpoints.now_ms(),
                journal=checkpoints.id,
                slot=entry.slot,
                turn=head.get("turn") if user == head.get("user") else None,
            )
            checkpoints.commit(
                await checkpoints.snapshot(),
                entry,
                partial(Batch.open_question, question=question, timeout_ms=timeout_ms),
            )
        outcome = await _await_answer(checkpoints, entry)
        if outcome.name == FAILURE:
            with checkpoints.blaming(entry):
                unwrap(outcome.name, outcome.body, None)
        try:
            return codec.load(outcome.body)
        except InvalidMessage as error:
            # It fitted the JSON Schema, but not a validator that only this worker has.
            asked = f"{text}\n\n{error}"


async def _await_answer(checkpoints: Checkpoints, entry: Entry) -> Outcome:
    """A question that the handler stops waiting for is withdrawn. One that outlives this run is not."""
    life = checkpoints.life
    try:
        return await checkpoints.journal.outcome(entry)
    except asyncio.CancelledError:
        if entry.question and not (life.failing or life.over or life.interruption):
            body = failure_body("cancelled", "The question was withdrawn.")
            withdraw = partial(Batch.close_question, question=entry.question, name=FAILURE, body=body)
            checkpoints.instance.queue(checkpoints.delivery, [withdraw])
        raise
