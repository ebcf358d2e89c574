"""Expands `${VAR}` in a guild file, and keeps the variables' values out of error messages."""

import os
import re
from collections.abc import Mapping

from guild.core.errors import did_you_mean
from guild.spec.parsing.nodes import MAX_PROBLEMS

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-((?:(?!\$\{)[^}])*))?\})?")
_QUOTED = re.compile(r"""(?<!\w)(['"])(.+?)\1(?!\w)""")


def expand(text: str) -> tuple[str, dict[str, str], list[str]]:
    """The text with its variables filled in, the values that were used, and what was wrong."""
    used: dict[str, str] = {}
    mistakes: list[str] = []

    def fill(match: re.Match[str]) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if len(mistakes) > MAX_PROBLEMS:
            return match[0]
        if name is None:
            mistakes.append("Write a variable as ${NAME} or ${NAME:-default}, and a literal '${' as '$${'.")
        elif name not in os.environ and default is None:
            hint = did_you_mean(name, os.environ) or f" Set it, or write ${{{name}:-default}}."
            mistakes.append(f"The environment variable {name} is not set.{hint}")
        else:
            used[name] = os.environ.get(name, "")
            return used[name] or default or ""
        return match[0]

    return _REFERENCE.sub(fill, text), used, mistakes


def conceal(message: str, near: Mapping[str, str], anywhere: Mapping[str, str]) -> str:
    """The message with `${NAME}` in place of each variable's value.

    `near` are the variables within the value that the message is about. It may quote just a part of
    one of those, or change its case.
    """

    def hide_quoted(match: re.Match[str]) -> str:
        quoted = match[2].casefold()
        for name, value in near.items():
            for form in (value.casefold(), repr(value)[1:-1].casefold()) if value else ():
                if quoted in form or form[:8] in quoted:
                    return f"${{{name}}}"
        return match[0]

    # What follows "Did you mean" is a known name, however much it resembles the value.
    said, asks, hint = message.partition(" Did you mean ")
    whole = {form: name for name, value in anywhere.items() for form in (value, repr(value)[1:-1])}
    words = {word: name for name, value in near.items() for word in re.findall(r"\w+", value)}
    return _replace(_QUOTED.sub(hide_quoted, said), words | whole) + asks + _replace(hint, whole)


def _replace(text: str, names: Mapping[str, str]) -> str:
    # Unquoted, a very short value cannot be told from the message's own words and numbers.
    forms = sorted((form for form in names if len(form) > 3), key=len, reverse=True)
    if not forms:
        return text
    return re.sub("|".join(map(re.escape, forms)), lambda match: f"${{{names[match[0]]}}}", text)
