"""The parts of `gather` and `broadcast` that handlers and clients share."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from guild.core.dialogues import BoundDialogue
from guild.core.directory import Directory, speakers
from guild.core.errors import (
    AskTimeout,
    DialogueError,
    GuildError,
    InvalidValue,
    LimitExceeded,
    ProtocolError,
    ReplayMismatch,
    Unavailable,
)
from guild.core.ids import AgentId, as_agent_id
from guild.core.log import get_logger
from guild.core.messages import RawMessage, wire_name
from guild.core.outcomes import Gathered
from guild.core.protocols import Protocol

_callbacks: set[asyncio.Future[Any]] = set()


def find_speakers(
    directory: Directory,
    protocol: Protocol | str,
    message: object,
    user: str | None,
    besides: str | None,
    thread: str | None = None,
) -> list[AgentId]:
    if isinstance(protocol, Protocol):
        name = message.type if isinstance(message, RawMessage) else wire_name(type(message))
        if name not in (names := [wire_name(request) for request in protocol.requests]):
            raise ProtocolError(f"{name} is not part of {protocol.name!r}. Send one of {', '.join(names)}.")
    found, differing = speakers(directory, protocol, user, besides, thread)
    if differing:
        get_logger().warning(
            "Some agents speak this protocol with another digest, and were left out",
            protocol=getattr(protocol, "name", protocol),
            agents=differing,
        )
    return found


def refuse_dialogue(targets: object) -> None:
    if isinstance(targets, BoundDialogue):
        raise DialogueError(
            "A dialogue has moves, not requests. An agent opens it with ctx.start_dialogues()."
        )


def listed(targets: Iterable[AgentId | str]) -> list[AgentId]:
    if isinstance(targets, AgentId):
        raise InvalidValue("gather takes a list of instances, or a protocol. For one instance, use ask.")
    return list(map(as_agent_id, targets))


async def gather(
    targets: Iterable[AgentId], ask: Callable[[AgentId], Awaitable[Any]], quorum: int | None
) -> Gathered[Any]:
    """Ask all targets at once, and collect their outcomes until `quorum` of them have answered."""
    if quorum is not None and not (isinstance(quorum, int) and quorum >= 1):
        raise InvalidValue(f"quorum= is a whole number from 1 up, or None for all, not {quorum!r}.")
    tasks = {asyncio.ensure_future(ask(target)): target for target in dict.fromkeys(targets)}
    done: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
    for task in tasks:
        task.add_done_callback(done.put_nowait)
    result: Gathered[Any] = Gathered()
    try:
        for _ in tasks:
            finished = await done.get()
            try:
                result.replies[tasks[finished]] = finished.result()
            except AskTimeout:
                continue
            except GuildError as error:
                if not _is_about_one_target(error):
                    raise
                result.errors[tasks[finished]] = error
            if len(result.replies) == quorum:
                break
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    result.missing = [t for t in tasks.values() if t not in result.replies and t not in result.errors]
    return result


def _is_about_one_target(error: GuildError) -> bool:
    return not isinstance(error, Unavailable | ReplayMismatch | LimitExceeded)


def notify(callback: Callable[[], object] | None) -> None:
    """Call a user's callback, plain or async, without letting it hold up or break the caller."""

    async def call() -> None:
        try:
            if callback and inspect.isawaitable(result := callback()):
                await result
        except Exception:
            get_logger().exception("on_agree failed")

    _callbacks.add(task := asyncio.ensure_future(call()))
    task.add_done_callback(_callbacks.discard)
