"""Reads a guild file and all that it includes into one tree of nodes, within limits of size and depth."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from guild.core.settings import Settings
from guild.spec.parsing.formats import PARSERS
from guild.spec.parsing.nodes import MAX_DEPTH, MAX_PROBLEMS, TOO_DEEP, TOO_MANY, Node, Place, Unreadable
from guild.spec.parsing.paths import MAX_RAW_BYTES, decode, label, locate, read_bytes
from guild.spec.parsing.variables import expand

# The limit is needed before the file that sets it can be parsed.
_RAISED_LIMIT = re.compile(r"""max_file_bytes["']?\s*[:=]\s*["']?(\d[\d_]{0,15})""")


class Document:
    """One guild file that is being read, with its includes.

    A mistake that leaves the rest readable is collected in `mistakes`. Any other raises `Unreadable`.
    """

    def __init__(self) -> None:
        self.mistakes: list[tuple[Place, str]] = []
        self.variables: dict[str, str] = {}
        self._limit: int = Settings.model_fields["max_file_bytes"].default
        self._raw = self._expanded = 0
        self._open: list[Path] = []
        self._included: dict[Path, Node] = {}

    def read(self, path: Path) -> Node:
        place = Place(label(path))
        data = read_bytes(path, place)
        if path.suffix.lower() not in PARSERS:
            raise Unreadable(place, "The name of a guild file ends in .yaml, .yml, .json or .toml.")
        text = decode(data[:MAX_RAW_BYTES], place.file)
        if not text.strip():
            raise Unreadable(place, "The file is empty. A guild needs at least an 'id'.")
        asked = [int(number.replace("_", "")) for number in _RAISED_LIMIT.findall(text)]
        self._limit = min(max([self._limit, *asked]), MAX_RAW_BYTES)
        return self._parse(path, text, len(data), place)

    def check_size(self, place: Place, limit: int) -> None:
        if max(self._raw, self._expanded) > limit:
            raise Unreadable(
                place,
                f"With includes and aliases expanded, the file is over {limit} bytes. "
                "The limit is settings.max_file_bytes.",
            )

    def scalar(self, value: Any, text: str, place: Place) -> Node:
        if not isinstance(value, str) or "${" not in value:
            return self._count(Node(value, place, text))
        text, used, mistakes = expand(value)
        self.variables |= used
        for mistake in mistakes:
            self._note(place, mistake)
        return self._count(Node(text, place, text, variables=used, broken=bool(mistakes)), 1 + len(value))

    def sequence(self, items: list[Node], place: Place) -> Node:
        return self._count(Node(items, place), 1)

    def mapping(
        self, entries: list[tuple[str, Place, Node]], place: Place, merged: Iterable[Node] = ()
    ) -> Node:
        values: dict[str, Node] = {}
        keys: dict[str, Place] = {}
        for key, key_place, value in entries:
            if key in keys:
                advice = f"It is also on line {keys[key].line}; keep one."
                self._note(key_place, f"The key {key!r} is repeated. {advice}")
            else:
                values[key], keys[key] = value, key_place
        if bases := list(merged)[::-1]:
            values = {key: value for base in bases for key, value in base.value.items()} | values
            keys = {key: key_place for base in bases for key, key_place in base.keys.items()} | keys
        return self._count(Node(values, place, keys=keys), 1 + sum(len(entry[0]) for entry in entries))

    def reuse(self, node: Node, place: Place) -> Node:
        """Use a node again, for an alias or a repeated include. It is shared, but its size counts again."""
        self._expanded += node.size
        self.check_size(place, self._limit)
        return node

    def mistake(self, place: Place, message: str) -> Node:
        self._note(place, message)
        return self._count(Node("", place, broken=True))

    def include(self, written: str, place: Place) -> Node:
        path = locate(written, self._open[-1].parent)
        if path in self._open:
            cycle = " -> ".join(each.name for each in (*self._open[self._open.index(path) :], path))
            return self.mistake(place, f"These files include each other: {cycle}. Remove one include.")
        if len(self._open) > MAX_DEPTH:
            raise Unreadable(place, TOO_DEEP)
        if path in self._included:
            return self.reuse(self._included[path], place)
        try:
            data = read_bytes(path, place)
            node = self._parse(path, decode(data, label(path)), len(data), place)
        except Unreadable as error:
            self.check_size(place, self._limit)
            node = self.mistake(error.place, str(error))
        return self._included.setdefault(path, node)

    def _note(self, place: Place, message: str) -> None:
        if len(self.mistakes) == MAX_PROBLEMS:
            raise Unreadable(place, TOO_MANY)
        self.mistakes.append((place, message))

    def _parse(self, path: Path, text: str, size: int, named_at: Place) -> Node:
        self._raw += size
        self.check_size(named_at, self._limit)
        parse = PARSERS.get(path.suffix.lower())
        if parse is None:
            return self._count(Node(text, named_at, text))
        self._open.append(locate(path.name, path.parent))
        try:
            return parse(text, label(path), self)
        except RecursionError:
            raise Unreadable(Place(label(path)), TOO_DEEP) from None
        finally:
            self._open.pop()

    def _count(self, node: Node, size: int | None = None) -> Node:
        if node.height > MAX_DEPTH:
            raise Unreadable(node.place, TOO_DEEP)
        self._expanded += node.size if size is None else size
        self.check_size(node.place, self._limit)
        return node
