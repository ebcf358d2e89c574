"""Brings an AG-UI client's messages up to date with a turn. Nothing here does I/O.

A client sends all its messages with each run, and those of a turn have ids that start with the turn's. So a
run that takes up a turn, after an interrupt or a lost connection, sends only what the client lacks.
"""

import json
import secrets
from collections.abc import Iterator

from ag_ui import core

from guild.core.outcomes import Chunk, Reset
from guild.core.users import Question, SystemAlert, ToolUse, UserChatResponse, UserEvent
from guild.gateway.doors.turns import Turn

Events = Iterator[core.BaseEvent]


class ClientMessages:
    def __init__(self, turn: Turn, messages: list[core.Message]) -> None:
        self._turn = turn
        self._messages = list(messages)
        self._ids = {message.id for message in messages}
        self._text_id = f"{turn.id}-text-"
        self._open: tuple[core.AssistantMessage, list[str]] | None = None
        self._ahead = self._shown()
        """The text that the client has beyond what the turn has streamed, since that last started over."""
        self._awaiting_approval: str | None = None
        self._approvals: dict[str, str | None] = {}

    def catch_up(self) -> Events:
        """What the turn had come to before this run."""
        for number, said in enumerate(self._turn.said):
            if isinstance(said, UserChatResponse):
                yield from self._tell(number, said)
        if not self._turn.ending:
            yield from self._extend("".join(self._turn.pieces), self._turn.pieces)

    def add(self, event: UserEvent) -> Events:
        """The event has been added to the turn."""
        match message := event.message:
            case Chunk():
                yield from self._extend(message.text, self._turn.pieces)
            case Reset():
                self._ahead = self._shown()
            case ToolUse():
                yield from self._use_tool(message)
            case Question() if event.kind == "question":
                self._approvals[message.id], self._awaiting_approval = self._awaiting_approval, None
            case UserChatResponse() if not event.ends_turn:
                yield from self._tell(len(self._turn.said) - 1, message)
            case SystemAlert() if not event.ends_turn:
                yield core.CustomEvent(name="alert", value=message.model_dump(mode="json"))

    def finish(self) -> Events:
        """The answer takes the place of what was streamed, which is most often the same text."""
        if isinstance(answer := self._turn.ending, UserChatResponse):
            shown = self._shown()
            if answer.text.startswith(shown):
                yield from self._write(answer.text[len(shown) :])
            else:
                yield from self._replace(answer.text)
        yield from self.close()

    def close(self) -> Events:
        if self._open:
            (message, pieces), self._open = self._open, None
            message.content = "".join(pieces)
            yield core.TextMessageEndEvent(message_id=message.id)

    def interrupt(self, question: Question) -> core.Interrupt:
        call_id = self._approvals.get(question.id)
        reason = "confirmation" if question.schema.get("type") == "boolean" else "input_required"
        return core.Interrupt(
            id=question.id,
            reason="tool_call" if call_id else reason,
            message=question.text,
            tool_call_id=call_id,
            response_schema=question.schema,
        )

    def _shown(self) -> str:
        closed = [message.content or "" for message in self._messages if self._is_text(message)]
        return "".join([*map(str, closed), *(self._open[1] if self._open else ())])

    def _is_text(self, message: core.Message) -> bool:
        return message.id.startswith(self._text_id)

    def _extend(self, piece: str, all_pieces: list[str]) -> Events:
        ahead, self._ahead = self._ahead, self._ahead[len(piece) :]
        if piece.startswith(ahead):
            yield from self._write(piece[len(ahead) :])
        elif not ahead.startswith(piece):
            yield from self._replace("".join(all_pieces))

    def _write(self, text: str) -> Events:
        if not text:
            return
        if not self._open:
            self._open = core.AssistantMessage(id=self._text_id + secrets.token_hex(4)), []
            self._messages.append(self._open[0])
            yield core.TextMessageStartEvent(message_id=self._open[0].id, role="assistant")
        self._open[1].append(text)
        yield core.TextMessageContentEvent(message_id=self._open[0].id, delta=text)

    def _replace(self, text: str) -> Events:
        """Only a snapshot can take text back."""
        yield from self.close()
        self._messages, self._ahead = [each for each in self._messages if not self._is_text(each)], ""
        yield core.MessagesSnapshotEvent(messages=list(self._messages))
        yield from self._write(text)

    def _tell(self, number: int, said: UserChatResponse) -> Events:
        message = core.AssistantMessage(id=f"{self._turn.id}-said-{number}", content=said.text)
        if said.text and self._is_new(message):
            yield from self.close()
            yield core.TextMessageStartEvent(message_id=message.id, role="assistant")
            yield core.TextMessageContentEvent(message_id=message.id, delta=said.text)
            yield core.TextMessageEndEvent(message_id=message.id)

    def _use_tool(self, use: ToolUse) -> Events:
        call_id, arguments = f"{self._turn.id}-{use.id}", json.dumps(use.arguments, ensure_ascii=False)
        call = core.ToolCall(id=call_id, function=core.FunctionCall(name=use.name, arguments=arguments))
        holder = core.AssistantMessage(id=f"{self._turn.id}-call-{use.id}", tool_calls=[call])
        yield from self.close()
        if self._is_new(holder):
            yield core.ToolCallStartEvent(
                tool_call_id=call_id, tool_call_name=use.name, parent_message_id=holder.id
            )
            yield core.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
            yield core.ToolCallEndEvent(tool_call_id=call_id)
        self._awaiting_approval = call_id if use.status == "waiting" else None
        if use.status not in ("waiting", "running"):
            content = use.status if use.result is None else use.result
            result = core.ToolMessage(
                id=f"{self._turn.id}-result-{use.id}", tool_call_id=call_id, content=content
            )
            if self._is_new(result):
                yield core.ToolCallResultEvent(message_id=result.id, tool_call_id=call_id, content=content)

    def _is_new(self, message: core.Message) -> bool:
        """Whether the client lacks it. From now on it counts as sent."""
        if message.id in self._ids:
            return False
        self._ids.add(message.id)
        self._messages.append(message)
        return True
