"""The changes that one run has made to its instance's `StateMap`s. They are committed with its state."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from guild.outbound.batch import Batch, Effect

_Changes = defaultdict[str, dict[str, bytes | None]]


class MapWrites:
    def __init__(self, agent_id: str, key: str) -> None:
        self._instance = agent_id, key
        self._all: _Changes = defaultdict(dict)
        self._uncommitted: _Changes = defaultdict(dict)

    def __iter__(self) -> Iterator[tuple[str, str, bytes | None]]:
        return ((name, key, value) for name, values in self._all.items() for key, value in values.items())

    def known(self, name: str) -> dict[str, bytes | None]:
        """All that the run has written to this map. A deleted key has None."""
        return self._all[name]

    def put(self, name: str, key: str, value: bytes | None) -> None:
        self._all[name][key] = self._uncommitted[name][key] = value

    def take(self) -> list[Effect]:
        """The effects of what has been written since the last call."""
        changes, self._uncommitted = self._uncommitted, defaultdict(dict)
        return [partial(self._write, name, values) for name, values in changes.items()]

    def forget(self) -> None:
        """Redis has all these writes already, and others may have been made over them since."""
        self._uncommitted.clear()
        for values in self._all.values():
            values.clear()

    def _write(self, name: str, values: dict[str, bytes | None], batch: Batch) -> None:
        stored = batch.keys.state_map(*self._instance, name)
        batch.put(stored, *[part for key, value in values.items() if value for part in (key, value)])
        batch.drop(stored, *[key for key, value in values.items() if value is None])
        batch.size += sum(len(value) for value in values.values() if value)
