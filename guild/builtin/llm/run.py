"""The loop that calls the model, runs the tools that it asks for, and calls it again.

All that can differ between two runs (the directory, the properties, the tools, the model) is read inside a
step, and what follows depends on the step's `Round` alone. So a turn survives a crash, and a deploy too.
"""

import random
from collections.abc import Awaitable, Callable
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

from pydantic import BaseModel

from guild.builtin.llm.calls import ToolCall
from guild.builtin.llm.completion import Completion, Message, Unanswered, Usage
from guild.builtin.llm.connections import Connections
from guild.builtin.llm.messages import opening_messages, round_messages
from guild.builtin.llm.notes import Notes
from guild.builtin.llm.output import Output
from guild.builtin.llm.props import LLMAgentProps
from guild.builtin.llm.toolbox import Toolbox
from guild.builtin.llm_server import ModelError
from guild.builtin.model_turns import Answer, count_use
from guild.core.agent import Agent
from guild.core.context import Context
from guild.core.errors import Refused
from guild.core.outcomes import Forwarded
from guild.core.users import ChatRequest

_CUT_OFF_NOTE = "[This answer was cut off at the model's length limit.]"
_LONGEST_PAUSE = 3600.0
_REFUSALS = {
    "length": "The model's answer was cut off at its length limit. Ask for less at a time.",
    "filtered": "The model's content filter stopped the answer.",
    "rounds": "That took too many steps, so it was left unfinished. Ask for one thing at a time.",
    "empty": "The model gave no answer. Try again, or put it another way.",
}


class Host(NamedTuple):
    """What a run needs of its agent."""

    agent: Agent
    props: LLMAgentProps
    connections: Connections
    on_usage: Callable[[Usage, Context], Awaitable[None]]


class Round(BaseModel):
    """What one call of the model came to. Part of the storage format; format 1 has the first two fields."""

    text: str = ""
    calls: list[ToolCall] = []
    attached: Message = {}
    """What else the server put in the message."""
    usage: Usage | None = None
    pause: float | None = None
    """The server gave no answer, and is to be asked again after this many seconds."""
    refusal: str = ""
    """Why the run ends here without an answer, as a key of `_REFUSALS`."""
    error: str = ""
    """Likewise, when the cause is not for users to read."""
    mistake: str = ""
    """What to tell the model, whose output does not fit its type."""


class ModelRun:
    def __init__(self, host: Host, ctx: Context, request: ChatRequest) -> None:
        self._host, self._ctx, self._request = host, ctx, request
        self._messages: list[Message] = []
        """What this run has added to the opening messages."""
        self._toolbox = Toolbox(host.agent, host.props, host.connections, ctx, ctx.user_id or request.user_id)
        self._answer = Answer(ctx, stream=False)
        self._notes: Notes | None = None
        self._output: Output | None = None
        self._mistakes = 0
        number = count_use(ctx, "model run")
        self._prefix = f"run {number} " if number > 1 else ""

    async def chat(self) -> str | Forwarded:
        self._answer = Answer(self._ctx)
        self._notes = notes = Notes(self._ctx, self._host.agent.id.type, self._request)
        round = await self._rounds()
        if target := next((call.to for call in round.calls if call.hands_off), None):
            await self._answer.end_paragraph()
            return await notes.hand_off(target)
        if round.refusal == "length" and round.text:
            await self._answer.end_round(_CUT_OFF_NOTE)
        else:
            await self._check(round)
        await notes.answered(round.usage, round.attached)
        return str(self._answer)

    async def complete(self, output: Output | None, *, stream: bool) -> Any:
        self._output, self._answer = output, Answer(self._ctx, stream=stream and not output)
        await self._check(round := await self._rounds())
        return output.read(round.text) if output else round.text or str(self._answer)

    async def _rounds(self) -> Round:
        """Go on until the model answers, hands off or cannot finish, and return that last round."""
        for number in count(1):
            round = await self._round(number)
            await self._answer.end_round(round.text)
            if round.usage:
                await self._host.on_usage(round.usage, self._ctx)
            if round.mistake:
                self._mistakes += 1
                self._messages += round_messages(round.text, round.attached, [], [])
                self._messages.append({"role": "user", "content": round.mistake})
                continue
            await self._run_calls(round, number)
            if not round.calls or any(call.hands_off for call in round.calls):
                break
        return round

    async def _run_calls(self, round: Round, number: int) -> None:
        results: list[str] = []
        for index, call in enumerate(round.calls, 1):
            name = f"{self._prefix}tool {number}.{index}"
            results.append(await self._toolbox.run(call, name, self._id_of(name)))
            messages = round_messages(round.text, round.attached, round.calls, results)
            if self._notes:  # After each call, since the turn may yet be cancelled or fail.
                await self._notes.keep(number, round.usage, messages)
            if index == len(round.calls):
                self._messages += messages

    async def _check(self, round: Round) -> None:
        refusal = round.refusal or ("" if str(self._answer) else "empty")
        if refusal or round.error:
            if round.usage:
                await self._ctx.flush()  # The error would undo what `on_usage` has done.
            raise ModelError(round.error) if round.error else Refused(_REFUSALS[refusal])

    async def _round(self, number: int) -> Round:
        """Each attempt is a step, so that it counts against the limit, and a pause holds no worker's slot."""
        for attempt in count(1):
            # These are not the step's arguments, which would have to be the same on every run.
            async def consult(attempt: int = attempt) -> Round:
                try:
                    return await self._consult(number)
                except Unanswered as busy:
                    return Round(pause=self._pause_after(busy, attempt))

            name = f"{self._prefix}model {number}" + (f", try {attempt}" if attempt > 1 else "")
            round = await self._ctx.step(name, consult, limit=self._host.props.limit)
            if round.pause is None:
                break
            await self._ctx.sleep(round.pause)
        return round

    def _pause_after(self, busy: Unanswered, attempt: int) -> float:
        pause = busy.retry_after or min(0.25 * 2.0 ** min(attempt, 10), 8) * random.uniform(0.75, 1)
        if attempt > self._host.props.max_retries or pause > _LONGEST_PAUSE:
            raise ModelError(str(busy)) from None
        self._ctx.logger.warning("The model's server is asked again", error=str(busy), retry_in=pause)
        return pause

    async def _consult(self, number: int) -> Round:
        props, output, notes = self._host.props, self._output, self._notes
        # The rounds of the agents that had this turn before count too, so handoffs cannot go round for ever.
        last = self._mistakes > 0 or number + (notes.rounds_before if notes else 0) >= props.max_rounds
        tools = await self._toolbox.tools(handoffs=notes is not None)
        opening = opening_messages(
            self._request, props, self._ctx.conversation_id, output.instruction if output else None
        )
        request: Message = {"messages": [*opening, *self._messages]}
        if output and (last or not tools):
            # Many servers refuse a response format beside tools, or then call none.
            request |= {"response_format": output.response_format} if props.structured_output else {}
        elif tools:
            request["tools"] = [tool.offer() for tool in tools.values()]
            request |= {"tool_choice": "none"} if last else {}
        completion = await self._host.connections.model.complete(request, self._answer.show)
        usage = completion.usage(props.model)
        self._ctx.logger.info(
            "The model answered",
            model=props.model,
            round=number,
            finish_reason=completion.finish_reason,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
        )
        round = Round(text=completion.text, attached=completion.attached, usage=usage)
        if completion.ending != "normal":
            return _unfinished(round, completion)
        if completion.calls and last:
            self._ctx.logger.warning("The model still wanted tools", max_rounds=props.max_rounds)
            round.refusal = "rounds"
        elif completion.calls:
            ids = [self._id_of(f"{self._prefix}{number}.{index}") for index in range(len(completion.calls))]
            round.calls = self._toolbox.plan(completion.calls, tools, ids)
        elif output and (mistake := output.mistake_in(round.text)):
            if self._mistakes < props.output_retries:
                round.mistake = f"That does not fit the schema: {mistake}. {output.demand}"
            else:
                round.error = f"The model's output did not fit in {self._mistakes + 1} tries: {mistake}."
        return round

    def _id_of(self, name: str) -> str:
        """Nine letters and digits, which is the one form of id that Mistral takes."""
        return sha256(self._ctx.idempotency_key(name).encode()).hexdigest()[:9]


def _unfinished(round: Round, completion: Completion) -> Round:
    """None of its calls is run, since the last may lack arguments, and others may be missing."""
    if completion.ending == "other":
        round.error = (
            f"The model's server broke off its answer, giving the reason {completion.finish_reason!r}."
        )
    else:
        round.refusal = completion.ending
    return round
