"""YAML 1.2 with `!include`, aliases and merge keys. No tag constructs an object."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from guild.core.errors import did_you_mean
from guild.spec.parsing.nodes import MAX_DEPTH, Node, NodeBuilder, Place, Unreadable, syntax_error

_STANDARD = "tag:yaml.org,2002:"
_CONVERTED = {f"{_STANDARD}{kind}" for kind in ("null", "bool", "int", "float")}
_KEPT = {f"{_STANDARD}{kind}" for kind in ("str", "timestamp", "value", "merge", "map", "seq")}
_LONGEST_NUMBER = 4300
"""Python's own limit for decimal digits. Past it, YAML 1.1's `1:2:3…` would take minutes to convert."""


class _ShallowScanner(Scanner):
    """Stops at brackets that are nested too deep, since the library visits every open one for each token."""

    def fetch_flow_collection_start(self, TokenClass: Any, to_push: str) -> None:
        if self.flow_level >= MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass, to_push)


class YamlParser:
    def __init__(self, file: str, document: NodeBuilder) -> None:
        self._file = file
        self._document = document
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.Scanner = _ShallowScanner
        self._yaml.composer.warn_double_anchors = False
        self._seen: dict[int, Node | None] = {}
        """What each of the library's nodes became; None while it is being read."""

    def parse(self, text: str) -> Node:
        try:
            roots = [root for root in self._yaml.compose_all(text) if root.value != ""]
        except RecursionError:
            raise
        except Exception as error:  # The scanner fails on some inputs with errors that are not its own.
            raise self._syntax_error(error, text) from None
        if len(roots) > 1:
            raise Unreadable(self._place(roots[1]), "A second document starts here. Keep one per file.")
        return self._read(roots[0]) if roots else Node(None, Place(self._file, 1))

    def _place(self, source: Any) -> Place:
        return Place(self._file, source.start_mark.line + 1)

    def _read(self, source: Any) -> Node:
        if id(source) not in self._seen:
            self._seen[id(source)] = None
            node = self._seen[id(source)] = self._convert(source, self._place(source))
            return node
        if earlier := self._seen[id(source)]:
            return self._document.reuse(earlier, self._place(source))
        return self._document.mistake(self._place(source), "This value holds an alias of itself. Remove it.")

    def _convert(self, source: Any, place: Place) -> Node:
        tag, is_scalar = str(source.tag), isinstance(source, ScalarNode)
        if tag == "!include":
            if is_scalar and source.value:
                return self._document.include(source.value, place)
            return self._document.mistake(place, "!include takes the name of one file.")
        if tag not in _CONVERTED | _KEPT:
            hint = did_you_mean(tag, ["!include"]) or " If it is text, put it in quotes."
            return self._document.mistake(place, f"Unknown tag {tag.replace(_STANDARD, '!!')!r}.{hint}")
        if is_scalar:
            return self._document.scalar(self._value(source), source.value, place)
        if isinstance(source, MappingNode):
            return self._mapping(source, place)
        return self._document.sequence([self._read(item) for item in source.value], place)

    def _value(self, scalar: ScalarNode) -> Any:
        try:
            converts = str(scalar.tag) in _CONVERTED and len(scalar.value) <= _LONGEST_NUMBER
            return self._yaml.constructor.construct_object(scalar) if converts else scalar.value
        except (ValueError, LookupError):  # It only looked like a number, as `0x_` does.
            return scalar.value

    def _mapping(self, source: MappingNode, place: Place) -> Node:
        entries, merged = [], []
        for key, value in source.value:
            where = self._place(key)
            if not isinstance(key, ScalarNode):
                self._document.mistake(where, "A key must be text. If this is a value, put it in quotes.")
            elif str(key.tag) != f"{_STANDARD}merge":
                entries.append((key.value, where, self._read(value)))
            else:
                node = self._read(value)
                for base in node.value if isinstance(node.value, list) else [node]:
                    if isinstance(base.value, dict):
                        merged.append(base)
                    elif not base.broken:
                        self._document.mistake(where, "'<<' takes a mapping, or a list of mappings.")
        return self._document.mapping(entries, place, merged)

    def _syntax_error(self, error: Exception, text: str) -> Unreadable:
        line, reason = None, "it cannot be parsed."
        if isinstance(error, ReaderError):
            line, reason = text.count("\n", 0, error.position) + 1, "it has a control character. Remove it."
        elif isinstance(error, MarkedYAMLError) and error.problem_mark:
            line, reason = error.problem_mark.line + 1, f"{error.problem}"
            if error.context_mark and error.context_mark.line + 1 != line:
                reason += f", {error.context} that starts on line {error.context_mark.line + 1}"
            source = "".join(text.split("\n")[error.problem_mark.line :][:1])
            if "\t" in source:
                reason += ". Use spaces, not tabs"
            elif "${" in source:
                reason += ". Put a value with ${…} in quotes"
            elif "mapping values" in reason or "alias" in reason:
                reason += ". Check the indentation, and quote a value that holds ': ' or starts with '*'"
            reason += "."
        return syntax_error("YAML", reason, text, Place(self._file, line))
