"""What a turn leaves for later ones: the model's tool rounds, and who has the thread.

The user's proxy keeps both beside the history. So they are bounded, cleared and forgotten with it, and the
agent's own `state` stays free for a subclass.
"""

import json

from guild.builtin.llm.completion import Message, Usage
from guild.builtin.proxy_state import TurnNote
from guild.core.context import Context
from guild.core.directory import proxy_for
from guild.core.messages import wire_name
from guild.core.outcomes import Forwarded
from guild.core.settings import KIB
from guild.core.users import ChatRequest, ModelRound, shortened

_LONGEST_RESULT = 16 * KIB
_LARGEST_SHARE = 32
"""A round that is kept takes at most this fraction of `max_message_bytes`."""


class Notes:
    def __init__(self, ctx: Context, agent: str, request: ChatRequest) -> None:
        self._ctx, self._agent, self._request = ctx, agent, request
        self._rounds: dict[int, ModelRound] = {}
        self.rounds_before = request.rounds_used
        self._rounds_made = 0

    async def keep(self, number: int, usage: Usage | None, messages: list[Message]) -> None:
        """Keep a round, in the place of what was kept of it before."""
        ctx, self._rounds_made = self._ctx, number
        messages = [
            each | {"content": shortened(each["content"], _LONGEST_RESULT)}
            if each["role"] == "tool"
            else each
            for each in messages
        ]
        if len(json.dumps(messages)) <= ctx.settings.max_message_bytes // _LARGEST_SHARE:
            self._rounds[number] = round = ModelRound(
                id=f"{ctx.message_id} {number}",
                conversation_id=ctx.conversation_id,
                model=usage.model if usage else "",
                messages=messages,
            )
            await self._tell_proxy(TurnNote(round=round))

    async def answered(self, usage: Usage | None, attached: Message) -> None:
        if attached:
            await self.keep(0, usage, [attached | {"role": "assistant"}])
        if self._agent in self._request.handoffs:
            await self._tell_proxy(TurnNote(handoffs={self._agent: None}))

    async def hand_off(self, target: str) -> Forwarded:
        await self._tell_proxy(TurnNote(handoffs={self._agent: target, target: None}))
        request, both = self._request, (self._agent, target)
        changes = {
            "rounds": [*request.rounds, *self._rounds.values()],
            "rounds_used": self.rounds_before + self._rounds_made,
            "handoffs": request.handoffs | dict.fromkeys(both),
        }
        return await self._ctx.forward(target, request.model_copy(update=changes))

    async def _tell_proxy(self, note: TurnNote) -> None:
        ctx = self._ctx
        if ctx.audience == "user" and ctx.user_id:
            proxy = proxy_for(await ctx.directory(workers=False), ctx.user_id)
            if any(handler.type == wire_name(TurnNote) for handler in proxy.handlers):
                await ctx.send(proxy.id, note)
