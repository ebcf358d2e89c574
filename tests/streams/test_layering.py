"""Only guild/streams names Redis commands, so that all reads and writes can be found in one folder."""

import ast
from pathlib import Path

import pytest

import guild

PACKAGE = Path(guild.__file__).parent
AMBIGUOUS = {"GET", "TIME", "TYPE"}  # also an HTTP method, and placeholders in the command line's help


@pytest.fixture
def commands(redis_server):
    return {name.upper() for name in redis_server.call("COMMAND", "LIST")}


def commands_in(source, commands):
    """The strings that are a command's name. An ambiguous one counts only as `call`'s first argument."""
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(str() as word) if word in commands and word not in AMBIGUOUS:
                found.append((node.lineno, word))
            case ast.Call(ast.Name("call") | ast.Attribute(attr="call"), [ast.Constant(str() as word), *_]):
                if word.upper() in commands:
                    found.append((node.lineno, word.upper()))
    return sorted(set(found))


def test_no_redis_command_is_named_outside_streams(commands):
    files = [file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(PACKAGE / "streams")]
    assert files
    assert [
        f"{file.relative_to(PACKAGE)}:{line}: {word}"
        for file in files
        for line, word in commands_in(file.read_text(encoding="utf-8"), commands)
    ] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("broker.call('HGET', key, field)", [(1, "HGET")]),
        ("broker.scan(key, 'ZSCAN')", [(1, "ZSCAN")]),
        ("call('get', key)", [(1, "GET")]),
        ("allow(methods=['GET'], kind='type')", []),
    ],
)
def test_the_search_tells_commands_from_other_words(commands, source, expected):
    assert commands_in(source, commands) == expected
