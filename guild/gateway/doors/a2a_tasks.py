"""Writes a turn as an A2A task, and what happens in it as that task's updates. Nothing here does I/O."""

from collections.abc import Iterator

from a2a.helpers import new_data_part
from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)

from guild.builtin.a2a.parts import SCHEMA_KEY, write_parts
from guild.core.users import Question, SystemAlert, UserChatResponse, UserEvent
from guild.gateway.doors.turns import State, Turn

STATES: dict[State, TaskState] = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "working": TaskState.TASK_STATE_WORKING,
    "asking": TaskState.TASK_STATE_INPUT_REQUIRED,
    "answered": TaskState.TASK_STATE_COMPLETED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
    "refused": TaskState.TASK_STATE_REJECTED,
    "failed": TaskState.TASK_STATE_FAILED,
}


def task_id_of(turn: Turn) -> str:
    """It names the thread too, so a task is found without an index."""
    return f"{turn.id}:{turn.thread_id}"


def split_task_id(task_id: str) -> tuple[str, str]:
    """The ids of the turn and of its thread."""
    turn_id, _, thread_id = task_id.partition(":")
    return turn_id, thread_id


def task_of(turn: Turn) -> Task:
    task = Task(id=task_id_of(turn), context_id=turn.thread_id, status=_status(turn))
    if turn.message:
        task.history.append(_message(turn, turn.id, Role.ROLE_USER, write_parts(turn.message.content or "")))
    task.history.extend(_said(turn, number) for number in range(len(turn.said)))
    if isinstance(turn.ending, UserChatResponse):
        task.artifacts.append(_answer(write_parts(turn.ending.content)))
    elif turn.pieces:
        task.artifacts.append(_answer([Part(text="".join(turn.pieces))]))
    return task


def updates(turn: Turn, event: UserEvent) -> Iterator[TaskArtifactUpdateEvent | TaskStatusUpdateEvent]:
    """The event has been added to the turn. Pieces grow the artifact, and the answer then replaces them."""
    task_id, context_id = task_id_of(turn), turn.thread_id
    if event.kind in ("chunk", "reset"):
        artifact, append = _answer([Part(text=event.text)]), len(turn.pieces) > 1
        yield TaskArtifactUpdateEvent(
            task_id=task_id, context_id=context_id, artifact=artifact, append=append
        )
    if isinstance(turn.ending, UserChatResponse):
        artifact = _answer(write_parts(turn.ending.content))
        yield TaskArtifactUpdateEvent(
            task_id=task_id, context_id=context_id, artifact=artifact, last_chunk=True
        )
    if event.kind in ("response", "alert", "question"):
        status = _status(turn)
        if not turn.at_rest:
            status.message.CopyFrom(_said(turn, len(turn.said) - 1))
        yield TaskStatusUpdateEvent(task_id=task_id, context_id=context_id, status=status)


def _status(turn: Turn) -> TaskStatus:
    status = TaskStatus(state=STATES[turn.state], timestamp=turn.updated_at)
    if isinstance(turn.ending, SystemAlert):
        parts = write_parts(turn.ending.content)
        status.message.CopyFrom(_message(turn, f"{turn.id}-end", Role.ROLE_AGENT, parts))
    elif turn.state == "asking":
        status.message.CopyFrom(_question(turn, next(iter(turn.questions.values()))))
    return status


def _said(turn: Turn, number: int) -> Message:
    said, message_id = turn.said[number], f"{turn.id}-{number}"
    if not isinstance(said, Question):
        return _message(turn, message_id, Role.ROLE_AGENT, write_parts(said.content))
    if not said.answered:
        return _question(turn, said)
    part = Part(text=said.answer) if isinstance(said.answer, str) else new_data_part(said.answer)
    return _message(turn, message_id, Role.ROLE_USER, [part])


def _question(turn: Turn, question: Question) -> Message:
    message = _message(turn, question.id, Role.ROLE_AGENT, [Part(text=question.text)])
    message.metadata.update({SCHEMA_KEY: question.schema})
    return message


def _message(turn: Turn, message_id: str, role: Role, parts: list[Part]) -> Message:
    return Message(
        message_id=message_id, task_id=task_id_of(turn), context_id=turn.thread_id, role=role, parts=parts
    )


def _answer(parts: list[Part]) -> Artifact:
    return Artifact(artifact_id="answer", name="answer", parts=parts)
