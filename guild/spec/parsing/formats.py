"""One parser per file format. Each hands what it finds to a `NodeBuilder`, and imports its library on use."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from guild.spec.parsing.nodes import MAX_DEPTH, TOO_DEEP, Node, NodeBuilder, Place, Unreadable, syntax_error

_JSON_TOKEN = re.compile(r'"(?:[^"\\]+|\\.)*+"|[\[\]{}]|[^\s,:\[\]{}]+')
# A string's closing quote is optional, or an unclosed one would be searched again from each quote in it.
_TOML_KEY_PART = re.compile(r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?""")
_TOML_TOKEN = re.compile(
    r'#.*|"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|'
    r"'{3}(?:[^']|'(?!''))*+'{0,5}|"
    rf"(?P<key>(?:{_TOML_KEY_PART.pattern})(?:[ \t]*+\.[ \t]*+(?:{_TOML_KEY_PART.pattern}))*+)"
)
_TOO_MANY_DIGITS = "A number has too many digits. Put it in quotes."


def _parse_yaml(text: str, file: str, document: NodeBuilder) -> Node:
    from guild.spec.parsing.yaml_format import YamlParser

    return YamlParser(file, document).parse(text)


def _parse_json(text: str, file: str, document: NodeBuilder) -> Node:
    """Parse JSON. The library checks the syntax but gives no lines, so the tokens are walked for those."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        hint = " It has no comments or trailing commas." if re.search(r",\s*[\]}]|//|/\*", text) else ""
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise syntax_error("JSON", f"{reason}.{hint}", text, Place(file, error.lineno)) from None
    except ValueError:
        raise Unreadable(Place(file), _TOO_MANY_DIGITS) from None
    ends = [match.start() for match in re.finditer("\n", text)]
    tokens = ((m[0], Place(file, bisect_left(ends, m.start()) + 1)) for m in _JSON_TOKEN.finditer(text))

    def read(token: str, place: Place) -> Node:
        if token == "[":
            items = []
            while (item := next(tokens))[0] != "]":
                items.append(read(*item))
            return document.sequence(items, place)
        if token == "{":
            entries = []
            while (key := next(tokens))[0] != "}":
                entries.append((json.loads(key[0]), key[1], read(*next(tokens))))
            return document.mapping(entries, place)
        value = json.loads(token)
        return document.scalar(value, value if isinstance(value, str) else token, place)

    return read(*next(tokens))


class _WrittenFloat(str):
    """A TOML float, still as it was spelt."""


def _parse_toml(text: str, file: str, document: NodeBuilder) -> Node:
    import tomllib

    # The library's time and memory grow with the square of a dotted key's length, so that is checked first.
    for token in _TOML_TOKEN.finditer(text):
        if token["key"] and len(_TOML_KEY_PART.findall(token["key"])) > MAX_DEPTH:
            raise Unreadable(Place(file, text.count("\n", 0, token.start()) + 1), TOO_DEEP)
    try:
        data = tomllib.loads(f"{text}\n", parse_float=_WrittenFloat)
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        reason = str(error).replace("Cannot overwrite a value", "A key is repeated")
        raise syntax_error("TOML", f"{reason}.", text, Place(file, int(line[1]) if line else None)) from None

    def read(value: Any, path: tuple[str | int, ...]) -> Node:
        place = Place(file, path=path)
        if isinstance(value, list):
            return document.sequence([read(item, (*path, index)) for index, item in enumerate(value)], place)
        if isinstance(value, dict):
            children = {key: read(child, (*path, key)) for key, child in value.items()}
            return document.mapping([(key, child.place, child) for key, child in children.items()], place)
        if isinstance(value, _WrittenFloat):
            return document.scalar(float(value), str(value), place)
        if hasattr(value, "isoformat"):  # Dates are text, as in the other formats.
            value = value.isoformat()
        try:
            written = str(value).lower() if isinstance(value, bool) else str(value)
        except ValueError:
            raise Unreadable(place, _TOO_MANY_DIGITS) from None
        return document.scalar(value, written, place)

    return read(data, ())


PARSERS: dict[str, Callable[[str, str, NodeBuilder], Node]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
    ".toml": _parse_toml,
}
