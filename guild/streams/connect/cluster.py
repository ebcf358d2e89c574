"""Asks the nodes of a Cluster which of them serves a slot."""

from typing import Any, NamedTuple

from guild.streams.connect.dialing import dial
from guild.streams.connect.refusals import Rejection, explain
from guild.streams.connect.urls import Address, Location
from guild.streams.wire import ReplyError

_SEED_TIMEOUT = 1.0


class Node(NamedTuple):
    address: Address
    hostname: str = ""
    """The name that it announces beside its address, which its certificate may hold instead."""


class ClusterMap:
    """The nodes that are known: those in the URL, and those that the latest answer named."""

    def __init__(self, location: Location) -> None:
        self._access = location.access
        self._nodes = self._listed = tuple(map(Node, location.addresses))

    async def primary(self, slot: int, timeout: float) -> Node:
        failures: list[OSError] = []
        for node in self._nodes:
            # Whatever happens, ask another one next time: this one's view may be out of date.
            self._nodes = (*(other for other in self._nodes if other != node), node)
            try:
                return await self._ask(node, slot, min(timeout, _SEED_TIMEOUT))
            except OSError as error:
                failures.append(error)
        raise max(failures, key=lambda failure: isinstance(failure, Rejection))

    async def _ask(self, asked: Node, slot: int, timeout: float) -> Node:
        question = [("CLUSTER", "SLOTS")]
        wire, (ranges,) = await dial(asked.address, self._access, question, timeout, name=asked.hostname)
        wire.close()
        if isinstance(ranges, ReplyError):
            raise Rejection(f"does not name its nodes: {explain(ranges)}")
        for first, last, owner, *_ in ranges:
            if first <= slot <= last:
                named = [_node(each, asked) for _, _, *shard in ranges for each in shard]
                kept = [node for node in self._nodes if node in self._listed or node in named]
                self._nodes = tuple(dict.fromkeys([*kept, *named]))
                return _node(owner, asked)
        raise Rejection(f"has no node for slot {slot}. Assign it, with `redis-cli --cluster fix`.")


def _node(entry: list[Any], asked: Node) -> Node:
    """Read one node of CLUSTER SLOTS. No endpoint means the host that was asked, and "?" an unset name."""
    endpoint, port, *rest = entry
    details = dict(zip(rest[1][::2], rest[1][1::2], strict=True)) if len(rest) > 1 else {}
    host = details.get(b"ip") if endpoint == b"?" else endpoint
    return Node(((host or b"").decode() or asked.address[0], port), details.get(b"hostname", b"").decode())
