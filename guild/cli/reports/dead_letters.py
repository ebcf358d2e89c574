"""The reports of `guild dead`."""

import json
import shlex
from collections.abc import Sequence

from rich.text import Text

from guild.cli import output
from guild.cli.reports.layout import BLANK, Report, clock, hanging, line
from guild.client.dead_letters import DeadLetter

_LABEL_WIDTH = 14


def list_report(letters: Sequence[DeadLetter], source: str) -> Report:
    for letter in letters:
        cells = [
            line(letter.id, "cyan"),
            line(clock(letter.at), "dim"),
            line(str(letter.agent), "bold"),
            line(letter.type),
            line(letter.reason, "red"),
        ]
        yield Text("  ").join(cells)
        yield from hanging("    ", line(letter.error, most=200))
    yield BLANK
    yield line(f"Next: guild dead show|retry|discard {shlex.quote(source)} ID", "dim")


def letter_report(letter: DeadLetter) -> Report:
    facts = {
        "dead letter": letter.id,
        "at": clock(letter.at),
        "instance": str(letter.agent),
        "conversation": letter.conversation_id,
        "user": letter.user_id,
        "reason": letter.reason,
        "attempts": str(letter.attempts),
        "error": letter.error,
        "type": letter.type,
        "message": json.dumps(letter.payload, indent=2, ensure_ascii=False),
    }
    for label, value in facts.items():
        if value:
            indented = output.safe(value).replace("\n", "\n" + " " * _LABEL_WIDTH)
            yield Text.assemble((label.ljust(_LABEL_WIDTH), "dim"), indented)
