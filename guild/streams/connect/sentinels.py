"""Follows the sentinels' word on which server is the primary.

A primary that Sentinel has replaced goes on taking writes for ten seconds or so, and then discards them.
Only the sentinels know, and at first only the one that leads the failover. So every sentinel is followed,
on one connection each, and the connections to the primary are revoked as soon as a failover begins. That is
two of Sentinel's ticks, or about 200 ms, before it promotes a replica, which has that long to catch up.

The watch has a thread of its own, so that it also serves the heartbeat while the main loop is blocked.
"""

import asyncio
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from guild.core.errors import GuildError
from guild.streams.connect.dialing import dial
from guild.streams.connect.refusals import Rejection, explain
from guild.streams.connect.urls import Address, Location
from guild.streams.wire import ReplyError, SocketWire

# An event's text is not read. It only says that it is time to ask again.
_EVENTS = (
    "+try-failover", "+elected-leader", "+promoted-slave", "+switch-master", "-failover-abort-not-elected",
    "-failover-abort-no-good-slave", "-failover-abort-slave-timeout",
)  # fmt: skip
_TIMEOUT = 1.0
_ASK_EVERY = 1.0
_ASK_EVERY_WITHOUT_EVENTS = 0.1
_RECONNECT_AFTER = 0.25
_WAIT_FOR_OTHERS = 0.3
_MOST_SENTINELS = 9


@dataclass(frozen=True)
class _View:
    """What one sentinel said last. Of two views, the one with the higher epoch is the newer."""

    sentinel_id: object
    primary: Address
    epoch: int
    failing_over: bool
    live: bool = True


class SentinelWatch:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._lock = threading.Lock()
        self._views: dict[Address, _View] = {}
        self._failures: dict[Address, Exception] = {}
        self._followed = set(location.addresses)
        self._first_heard: float | None = None
        self._wires: WeakKeyDictionary[SocketWire, Address] = WeakKeyDictionary()
        self._loop = asyncio.new_event_loop()
        self._following = self._loop.create_task(self._follow_all(), name="guild-sentinels")
        self._thread = threading.Thread(target=self._run, name="guild-sentinels", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with suppress(RuntimeError):  # It has closed already.
            self._loop.call_soon_threadsafe(self._following.cancel)
        self._thread.join(_TIMEOUT)

    async def primary(self) -> Address:
        """The primary's address. Raises `OSError` during a failover, or if no sentinel has named one."""
        while not self._has_heard_enough():  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        with self._lock:
            return self._primary()

    def guard(self, wire: SocketWire, address: Address) -> None:
        """Revoke this connection as soon as its server is not the primary, which may be now."""
        with self._lock:
            self._wires[wire] = address
            self._revoke_stale()

    def doubt(self) -> None:
        """The primary could not be used, so let the live sentinels overrule those that have gone silent."""
        with self._lock:
            self._views = {at: view for at, view in self._views.items() if view.live} or self._views
            self._revoke_stale()

    def _has_heard_enough(self) -> bool:
        with self._lock:
            if self._first_heard is not None and monotonic() - self._first_heard > _WAIT_FOR_OTHERS:
                return True
            return self._followed <= {*self._views, *self._failures} or self._following.done()

    def _primary(self) -> Address:
        if not self._views:
            failures = [*self._failures.values(), ConnectionError("no sentinel has answered")]
            failure = max(failures, key=lambda each: isinstance(each, GuildError | Rejection))
            raise failure.with_traceback(None)
        if any(view.failing_over for view in self._views.values()):
            raise Rejection("is in the middle of a failover. Try again when Sentinel has ended it.")
        return max(self._views.values(), key=lambda view: (view.epoch, view.live)).primary

    def _revoke_stale(self) -> None:
        primary = None
        with suppress(OSError, GuildError):
            primary = self._primary()
        for wire, address in list(self._wires.items()):
            if address != primary:
                del self._wires[wire]
                wire.revoke(Rejection("is being replaced by Sentinel. Try again after the failover."))

    # The rest runs in the watch's thread.

    def _run(self) -> None:
        with closing(self._loop):
            self._loop.run_until_complete(asyncio.wait([self._following]))

    async def _follow_all(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            for sentinel in set(self._location.addresses):
                self._tasks.create_task(self._keep_following(sentinel))

    async def _keep_following(self, sentinel: Address) -> None:
        """Follow one that the URL lists for good, and any other until its connection ends."""
        listed = sentinel in self._location.addresses
        while True:
            try:
                await self._follow(sentinel, listed)
            except Exception as error:
                with self._lock:
                    self._failures[sentinel] = error
                    if view := self._views.get(sentinel):
                        self._views[sentinel] = replace(view, live=False, failing_over=False)
            await asyncio.sleep(_RECONNECT_AFTER)
            if not listed:
                with self._lock:
                    self._followed.remove(sentinel)
                    self._failures.pop(sentinel, None)
                return

    async def _follow(self, sentinel: Address, listed: bool) -> None:
        name, news = self._location.name, asyncio.Event()
        # RESP3 lets a connection that has subscribed go on asking.
        greeting = [("SENTINEL", "MYID"), ("HELLO", 3)]
        wire, (sentinel_id, hello) = await dial(sentinel, self._location.sentinel_access, greeting, _TIMEOUT)
        with closing(wire):
            pause = _ASK_EVERY_WITHOUT_EVENTS
            if not isinstance(hello, ReplyError):
                wire.on_push = news.set
                replies = await wire.exchange([("SUBSCRIBE", event) for event in _EVENTS], _TIMEOUT)
                if ReplyError not in map(type, replies):
                    pause = _ASK_EVERY
            questions = [
                ("SENTINEL", word, name) for word in ("MASTER", "GET-MASTER-ADDR-BY-NAME", "SENTINELS")
            ]
            while listed or not self._is_followed(sentinel_id, besides=sentinel):
                news.clear()
                state, address, peers = await wire.exchange(questions, _TIMEOUT)
                if isinstance(address, ReplyError):
                    raise Rejection(f"does not name the primary: {explain(address)}")
                if not address:
                    raise Rejection(f"knows no service named {name!r}. Use a name from SENTINEL MASTERS.")
                self._hear(sentinel, _read_view(sentinel_id, _fields(state), address), peers)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await news.wait()
        with self._lock:
            self._views.pop(sentinel, None)

    def _is_followed(self, sentinel_id: object, *, besides: Address) -> bool:
        views = self._views.items()
        return any(at != besides and view.live and view.sentinel_id == sentinel_id for at, view in views)

    def _hear(self, sentinel: Address, view: _View, peers: Any) -> None:
        with self._lock:
            # A silent sentinel's view matters only while it knows of a primary that the others do not.
            kept = {at: old for at, old in self._views.items() if old.live or old.primary != view.primary}
            self._views = kept | {sentinel: view}
            self._first_heard = self._first_heard or monotonic()
            self._revoke_stale()
            for peer in map(_fields, peers if isinstance(peers, list) else ()):
                at = peer["ip"], int(peer["port"])
                known = at in self._followed or self._is_followed(peer["runid"].encode(), besides=at)
                if not known and "s_down" not in peer["flags"] and len(self._followed) < _MOST_SENTINELS:
                    self._followed.add(at)
                    self._tasks.create_task(self._keep_following(at))


def _read_view(sentinel_id: object, state: dict[str, str], address: list[bytes]) -> _View:
    primary = address[0].decode(), int(address[1])
    # A sentinel that only stands for election may lose it. Once it has promoted a replica, it names that one.
    step = state.get("failover-state")
    leads = step != "wait_start" or "force_failover" in state["flags"]
    failing_over = leads and step not in (None, "reconf_slaves", "update_config")
    return _View(sentinel_id, primary, int(state.get("config-epoch", 0)), failing_over)


def _fields(reply: Any) -> dict[str, str]:
    """A map in either protocol. It is empty if the sentinel's user may not ask for it."""
    if isinstance(reply, ReplyError):
        return {}
    pairs = reply.items() if isinstance(reply, dict) else zip(reply[::2], reply[1::2], strict=True)
    return {name.decode(): value.decode() for name, value in pairs}
