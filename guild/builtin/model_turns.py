"""What `LLMAgent` and the frameworks' adapters do alike: stream an answer, number steps, seek approval."""

import json
from collections import Counter
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from guild.core.context import Context
from guild.core.durations import Duration
from guild.core.errors import AskTimeout, Cancelled, DefinitionError
from guild.core.users import ToolUse

Approvers = str | Collection[str]
"""One user id or several, of whom the first to answer decides. "user" is the conversation's own."""

_PARAGRAPH = "\n\n"
_uses: WeakKeyDictionary[Context, Counter[str]] = WeakKeyDictionary()


class Answer:
    """The text of all of a model's rounds so far, as the user has been shown it."""

    def __init__(self, ctx: Context, *, stream: bool = True) -> None:
        self._ctx, self._stream = ctx, stream
        self._pieces: list[str] = []
        self._round_has_text = False

    async def show(self, piece: str) -> None:
        if not piece:
            return
        first, self._round_has_text = not self._round_has_text, True
        self._pieces.append(_PARAGRAPH + piece if first and self._pieces else piece)
        if self._stream:
            # The screen may have text of the handler's earlier runs of a model too.
            await self._ctx.stream(
                _PARAGRAPH + piece if first and count_use(self._ctx, "text") > 1 else piece
            )

    async def end_round(self, text: str) -> None:
        # A round that came from the journal has streamed nothing in this run.
        if not self._round_has_text:
            await self.show(text)
        self._round_has_text = False

    async def end_paragraph(self) -> None:
        """For when another agent streams next."""
        if self._pieces and self._stream:
            await self._ctx.stream(_PARAGRAPH)

    def __str__(self) -> str:
        return "".join(self._pieces)


def count_use(ctx: Context, name: str) -> int:
    """How often this handler has used the name, this time included. A replay counts in the same order."""
    uses = _uses.setdefault(ctx, Counter())
    uses[name] += 1
    return uses[name]


def check_approvers(approvers: object) -> list[str]:
    listed = [approvers] if isinstance(approvers, str) else approvers
    if isinstance(listed, Collection) and listed and all(isinstance(each, str) and each for each in listed):
        return sorted(listed)
    raise DefinitionError(f'An approval is "user" or a list of one or more user ids, not {approvers!r}.')


def approver_ids(approvers: Approvers | None, ctx: Context) -> list[str] | None:
    """None if no approval is needed. It is empty if one is needed, and there is nobody to give it."""
    if approvers is None:
        return None
    named = (ctx.user_id if each == "user" else each for each in check_approvers(approvers))
    return list(filter(None, named))


async def seek_approval(
    ctx: Context, use: ToolUse, user_ids: list[str] | None, timeout: Duration, arguments: dict[str, Any]
) -> str:
    """Ask whether a call may run, and return why it may not, for the model. No timeout runs meanwhile."""
    if user_ids is None:
        return ""
    if not user_ids:
        return "The call needs a user's approval, and there is no user. It did not run."
    # A replay compares this text, so a change to it would park the turns that wait for an approval.
    whose = f" for {ctx.user_id}" if ctx.user_id and user_ids != [ctx.user_id] else ""
    text = f"Allow {use.name}{whose}?\n{json.dumps(arguments, ensure_ascii=False)}"
    await ctx.show(use.model_copy(update={"status": "waiting"}))
    try:
        answer = await ctx.ask_anyone(text, user_ids, expect=bool, timeout=timeout, pause_timeouts=True)
    except (AskTimeout, Cancelled):
        return "Nobody approved the call in time. It did not run."
    return "" if answer.value else "The call was not approved, and did not run."
