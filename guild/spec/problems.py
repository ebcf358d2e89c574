"""Describes the mistakes in a spec, each with the place where it was made."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from guild.core.errors import GuildError, describe, did_you_mean
from guild.spec.parsing.coercion import keys_at

KeyPath = tuple[str | int, ...]

_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
_EXPECTED = {
    **dict.fromkeys(("model_type", "dict_type", "dataclass_type"), "Expected keys with values."),
    **dict.fromkeys(("list_type", "tuple_type", "set_type"), "Expected a list."),
    "string_type": "Expected text.",
}


class Finding(NamedTuple):
    """A problem that has not been traced to a file and a line."""

    path: KeyPath
    message: str
    about_key: bool = False
    """It quotes only keys, never a value."""


@dataclass(frozen=True, slots=True)
class Problem:
    """One mistake. `file` is None in a spec that was built in code, and `line` also in a TOML file."""

    message: str
    file: str | None = None
    line: int | None = None
    path: str = ""
    """The keys that lead to it, such as `agents[0].id`."""

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line or self.path) if part)
        text = f"{place}: {self.message}" if place else self.message
        return " ".join(text.splitlines()).encode(errors="backslashreplace").decode()


class SpecError(GuildError, ValueError):
    """A guild file or a spec cannot be used. `problems` has every reason that was found."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Self:
        return cls(Problem(finding.message, path=spell(finding.path)) for finding in findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def spell(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def refuse(findings: Iterable[Finding]) -> None:
    """Raise `SpecError` if there are any findings."""
    if found := list(findings):
        raise SpecError.of(found)


def explain(error: Exception, model: Any, at: KeyPath = ()) -> Iterator[Finding]:
    """Why the data at this path is not a valid `model`."""
    if not isinstance(error, ValidationError):
        yield Finding(at, f"A validator of {model.__name__} failed with {describe(error)}")
        return
    for detail in error.errors(include_input=False, include_url=False):
        about_key = detail["type"] in (*_UNKNOWN, "missing")
        yield Finding((*at, *detail["loc"]), _reword(detail, model, at), about_key)


def without_mistakes(data: Any, found: Iterable[Finding], at: KeyPath) -> dict[str, Any]:
    """The keys of the data at this path that no finding is about."""
    wrong = {finding.path[len(at) :][:1] for finding in found}
    return {key: data[key] for key in data if (key,) not in wrong} if isinstance(data, dict) else {}


def _reword(detail: ErrorDetails, model: Any, at: KeyPath) -> str:
    kind, path = detail["type"], detail["loc"]
    if path and kind in _UNKNOWN:
        known = keys_at(model, path[:-1])
        choices = f" The keys here are: {', '.join(known)}." if known else " No keys are expected here."
        return f"Unknown key {path[-1]!r}.{did_you_mean(str(path[-1]), known) or choices}"
    if path and kind == "missing":
        return f"The key {path[-1]!r} is missing. Give it a value."
    text = _EXPECTED.get(kind) or detail["msg"].removeprefix("Value error, ")
    key = next((key for key in reversed((*at, *path)) if isinstance(key, str)), None)
    return f"{f'{key}: ' if key else ''}{text}{'' if text.endswith(('.', '?')) else '.'}"
