"""`StateMap`, an instance's state that is too large to load and save whole."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, Protocol, TypeVar, overload

from guild.core.codec import codec_for
from guild.core.errors import DefinitionError, LimitExceeded
from guild.core.ids import check_length
from guild.core.settings import Settings

K = TypeVar("K")
V = TypeVar("V")
T = TypeVar("T")


class MapStore(Protocol):
    """An instance's maps, as the handler that is running sees them. Keys and values are JSON."""

    settings: Settings

    async def get(self, name: str, key: str) -> bytes | None: ...

    def put(self, name: str, key: str, value: bytes | None) -> None:
        """None deletes the key."""

    async def count(self, name: str) -> int: ...

    def items(self, name: str) -> AsyncIterator[tuple[str, bytes]]: ...


class StateMap(Generic[K, V]):
    """A map in an instance's state, read and written by key. Annotate it in the agent's class.

    It commits, rolls back and replays with `state`. `get` returns a copy, so `set` a value to change it.
    One handler may read and write 256 MiB. What a failed attempt has committed in a clean-up stays in the
    map, unless the retry writes the same key.
    """

    def __init__(
        self, name: str, key_type: Any, value_type: Any, store: Callable[[], MapStore | None]
    ) -> None:
        """The runtime makes these."""
        self._name = name
        self._keys = codec_for(key_type)
        self._values = codec_for(value_type)
        self._find_store = store

    @overload
    async def get(self, key: K) -> V | None: ...

    @overload
    async def get(self, key: K, default: T) -> V | T: ...

    async def get(self, key: K, default: Any = None) -> Any:
        store = self._store()
        stored = await store.get(self._name, self._written(key, store.settings))
        return default if stored is None else self._values.load(stored)

    async def set(self, key: K, value: V) -> None:
        store = self._store()
        written, most = self._values.dump(value, store.settings), store.settings.max_state_bytes
        if len(written) > most:
            raise LimitExceeded(
                "max_state_bytes", f"A value of {self._name} is {len(written)} bytes, over {most}. Split it."
            )
        store.put(self._name, self._written(key, store.settings), written)

    async def delete(self, key: K) -> None:
        """A key that is not there is no error."""
        store = self._store()
        store.put(self._name, self._written(key, store.settings), None)

    async def count(self) -> int:
        return await self._store().count(self._name)

    async def items(self) -> AsyncIterator[tuple[K, V]]:
        """Every key and value once, in no particular order."""
        async for key, value in self._store().items(self._name):
            yield self._keys.load(key.encode()), self._values.load(value)

    def _store(self) -> MapStore:
        if store := self._find_store():
            return store
        raise outside_handler(self._name)

    def _written(self, key: K, settings: Settings) -> str:
        return check_length(self._keys.dump(key, settings).decode(), settings.max_key_length)


def outside_handler(name: str) -> DefinitionError:
    return DefinitionError(
        f"The StateMap {name!r} can be used only in a handler, and not in a step, `on_start` or `close`."
    )
