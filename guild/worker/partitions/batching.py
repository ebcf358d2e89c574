"""Gathers an instance's queued messages for a handler that has `batch=`.

A batch that fails is tried again in halves, with no attempt counted, until the message to blame runs alone.
That one then fails as any message does.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

from guild.core.blueprint import Blueprint, Handler
from guild.core.context import Context
from guild.core.envelope import Head
from guild.core.ids import derive_id
from guild.handling.dispatch import choose
from guild.handling.interfaces import Services
from guild.handling.mailbox import Bundle, Delivery, Mailbox
from guild.handling.undo import COMPENSATION, is_undoing

_ONLY_ALONE = frozenset(("reply", "control", "move", "ttl", "re"))


class Batcher:
    __slots__ = ("_suspects",)

    def __init__(self) -> None:
        self._suspects = 0
        """How many messages at the mailbox's front were in a batch that failed."""

    def gather(
        self,
        mailbox: Mailbox,
        blueprint: Blueprint,
        services: Services,
        context: Callable[[Delivery], Context],
    ) -> Bundle | None:
        """The next batch, or None if the first message is to run alone."""
        most = (self._suspects + 1) // 2 or blueprint.largest_batch
        members: list[Delivery] = []
        messages: list[Any] = []
        handler: Handler | None = None
        for each in islice(mailbox, most):
            if isinstance(each, bytes) or not _may_join(each, members[0] if members else each, services):
                break
            try:
                taker, (message,) = choose(
                    blueprint, each.head, each.body, context(each) if blueprint.matches else None
                )
            except Exception:
                break
            handler = handler or taker
            if taker.function is not handler.function or len(members) >= handler.mark.batch:
                break
            if each.head.get("hops") and not each.counted and services.budget.spend(each.head):
                break
            each.counted = True
            members.append(each)
            messages.append(message)
        if handler is None or len(members) < 2:
            self._suspects = max(self._suspects - 1, 0)
            return None
        last, head = members[-1], _joint_head(members)
        return Bundle(
            last.entry_id, last.key, head, b"", counted=True, members=members, call=(handler, messages)
        )

    def note(self, bundle: Bundle, *, succeeded: bool) -> None:
        count = len(bundle.members)
        self._suspects = max(self._suspects - count, 0) if succeeded else count


def _may_join(delivery: Delivery, first: Delivery, services: Services) -> bool:
    """A batch has one `ctx`, so it never mixes users or threads."""
    head = delivery.head
    return (
        not (delivery.progress or delivery.overruled_with or head["conv"] in services.cancelled)
        and _ONLY_ALONE.isdisjoint(head)
        and head.get("user") == first.head.get("user")
        and head.get("thread") == first.head.get("thread")
    )


def _joint_head(members: list[Delivery]) -> Head:
    """That of the last message. A batch of several conversations sends in one of its own.

    Otherwise a cancel of one would stop what was sent for the others.
    """
    head = members[-1].head.copy()
    head["hops"] = max([each.head.get("hops", 0) for each in members])
    if any(each.head["conv"] != head["conv"] for each in members):
        undoing = any(is_undoing(each.head) for each in members)
        head["conv"] = (COMPENSATION if undoing else "") + derive_id(f"{head['id']} batch")
        head.pop("spell", None)
    return head
