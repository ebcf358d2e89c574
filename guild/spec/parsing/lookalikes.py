"""Names the characters that look like a file's syntax, or like nothing, and so hide the cause of a mistake.

They come from web pages, word processors and East Asian keyboards.
"""

import re
import unicodedata

_MEANT = dict.fromkeys("\u201c\u201d\u201e\xab\xbb", '"') | dict.fromkeys("\u2018\u2019\u201a", "'")
_MEANT |= dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")


def name_lookalike(text: str, subject: str) -> str:
    """A sentence, with a leading space, about the first such character in the text; empty if it has none."""
    for character in dict.fromkeys(re.findall(r"[^\x00-\x7f]", text)):
        if advice := _advice(character):
            name = unicodedata.name(character).lower()
            article = "an" if name[0] in "aeio" else "a"
            return f" {subject} has {article} {name} (U+{ord(character):04X}), {advice}"
    return ""


def lookalike_near(text: str, line: int | None) -> str:
    """The same sentence for a syntax error, which a parser may notice only at the next line with content.

    Farther away only odd spaces are named, since curly quotes and the like belong in prose.
    """
    lines = dict(enumerate(text.split("\n"), 1))
    filled = [number for number, each in lines.items() if each.strip(" \t")[:1] not in ("", "#")]
    near = [number for number in filled if line and number <= line][-2:]
    spaced = (number for number in filled if re.search(r"[^\S\x00-\x7f]", lines[number]))
    hints = (name_lookalike(lines[number], f"Line {number}") for number in (*reversed(near), *spaced))
    return next(filter(None, hints), "")


def _advice(character: str) -> str:
    category = unicodedata.category(character)
    if category.startswith("Z"):
        return "which does not count as a space."
    if category == "Cf":
        return "which is invisible. Remove it."
    if unicodedata.decomposition(character).startswith("<wide>"):
        meant = unicodedata.normalize("NFKC", character)
    else:
        meant = _MEANT.get(character, "")
    return meant and f"which does not count as {meant!r}."
