"""Crashes each handler just before its final commit, and compares the run that follows with it.

That is the latest moment for a crash, so the second run is checked against every call in the journal.
"""

import asyncio

from guild.core.codec.unset import unmarked
from guild.core.errors import Refused
from guild.core.messages import encode
from guild.handling.calls.screens import reset_pieces
from guild.handling.run import Run
from guild.testing.failures import CheckFailed

_SHOWN = 600


class Replayer:
    def __init__(self) -> None:
        self._first: dict[tuple[str, bytes], list[str]] = {}

    def is_replay(self, run: Run) -> bool:
        return _key(run) in self._first

    async def check(self, run: Run, result: object) -> None:
        """Call it when a handler has ended. `result` is what it returned, or its refusal."""
        ending = await _ending(run, result)
        first = self._first.pop(_key(run), None)
        if first is None:
            self._first[_key(run)] = ending
            await _crash(run)
        elif first != ending:
            raise CheckFailed(_difference(first, ending))


def _key(run: Run) -> tuple[str, bytes]:
    return run.instance.address, run.delivery.entry_id


async def _ending(run: Run, result: object) -> list[str]:
    """What the run's final commit would hold, a line for each thing."""
    if isinstance(result, Refused):
        return [f"refused: {result}"]
    lines = [f"{kind} {target}: {_text(body)}" for _, kind, target, body, *_ in run.outbox.sends]
    if not all(send.root for send in run.outbox.sends):
        lines.sort()  # Branches may get there in any order.
    if "reply" in run.head and not run.outbox.handed_on:
        name, body = encode(result, run.services.settings, answer=True)
        lines.append(f"answer {name}: {_text(body)}")
    if writes := run.outbox.map_writes:
        lines += sorted(f"{name}[{key}]: {_text(value or b'deleted')}" for name, key, value in writes)
    actor = run.instance.actor
    if run.outbox.deletes:
        lines.append("delete_self")
    elif actor.agent and (state := await actor.snapshot(actor.agent)):
        lines.append(f"state: {_text(state)}")
    return lines


def _text(data: bytes) -> str:
    """All fields of a state that was loaded count as set, and a new one's do not. That is no difference."""
    return unmarked(data).decode()


async def _crash(run: Run) -> None:
    if run.checkpoints:
        # Which branch won a race is not the handler's doing, so the second run gets the same winner.
        run.checkpoints.save()
    run.instance.changes.queue(run.delivery, reset_pieces(run.outbox))
    await run.instance.actor.close(run.services.log)  # A crash loses the object, and all but its state.
    run.life.interrupt("abandoned")
    await asyncio.sleep(0)


def _difference(first: list[str], second: list[str]) -> str:
    gone, new = [line for line in first if line not in second], [line for line in second if line not in first]
    if not (gone or new):  # Only their order or their number differs.
        gone, new = first, second
    lines = [
        f"  {label} {line[:_SHOWN]}{'…' if len(line) > _SHOWN else ''}"
        for label, shown in (("first run: ", gone), ("second run:", new))
        for line in shown or ["nothing of the kind"]
    ]
    return "\n".join(
        [
            "The handler ran again, as it would after a crash, and did something else.",
            *lines,
            "Take times and ids from ctx.now() and ctx.uuid(), put whatever else can vary in a ctx.step(), "
            "and keep what must last in self.state.",
        ]
    )
