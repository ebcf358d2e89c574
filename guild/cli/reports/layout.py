"""The pieces that every report is made of."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from guild.cli import output

Report = Iterable[RenderableType]

BLANK = Text()

_UNBOUNDED = 10_000
_COLOURS = {
    "green": ("ok",),
    "yellow": ("retried", "retrying", "undecided", "slow", "warning", "refused", "busy", "expired"),
    "red": ("failed", "dead", "shard", "unhosted", "outdated", "parked", "parks"),
    "cyan": ("waiting", "queued", "delayed"),
}


def show(report: Report) -> None:
    """Print a report. Lines are wrapped only on a terminal, so that `grep` finds them whole."""
    console = output.console()
    if not console.is_terminal:
        console.width = _UNBOUNDED
    for part in report:
        console.print(part, soft_wrap=isinstance(part, Text))


def line(text: str, style: str = "", *, most: int = 500) -> Text:
    """Put text from Redis on one line, so that no part of it can be mistaken for another entry."""
    cut = text if len(text) <= most else f"{text[: most - 1]}…"
    return output.styled(output.safe(cut).replace("\n", "\\n").replace("\t", "\\t"), style)


def badge(state: str, width: int = 0) -> Text:
    colour = next((colour for colour, states in _COLOURS.items() if state in states), "dim")
    return line(state.ljust(width), colour)


def hanging(margin: Text | str, text: Text) -> Iterable[Text]:
    """Wrap text to the terminal's width, with `margin` before each line."""
    console = output.console()
    width = max(console.width - len(margin), 30) if console.is_terminal else _UNBOUNDED
    for part in text.wrap(console, width):
        part.rstrip()
        yield Text.assemble(margin, part)


def table(columns: Sequence[str], rows: Iterable[Sequence[Text]], *, numbers: Sequence[str] = ()) -> Table:
    made = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        made.add_column(column, justify="right" if column in numbers else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Format a duration in its two largest units, as in `2h 5m`."""
    seconds = max(seconds, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    for large, small, size, per_large in (("d", "h", 3600, 24), ("h", "m", 60, 60), ("m", "s", 1, 60)):
        whole, rest = divmod(round(seconds / size), per_large)
        if whole:
            return f"{whole}{large} {rest}{small}" if rest else f"{whole}{large}"
    return f"{seconds:.0f}s"


def between(start: datetime, end: datetime) -> str:
    return duration((end - start).total_seconds())


def timing(state: str, since: datetime | None, until: datetime | None, now: datetime) -> str:
    """Say how long an unfinished message has waited, and when its wait ends."""
    parts = []
    if since:
        parts.append(f"due in {between(now, since)}" if state == "delayed" else f"for {between(since, now)}")
    if until:
        event = "next attempt" if state == "retrying" else "deadline"
        parts.append(
            f"{event} in {between(now, until)}" if until > now else f"{event} due {between(until, now)} ago"
        )
    return ", ".join(parts)


def compensating(compensations: Sequence[str]) -> Text:
    return line(f"If it fails or is cancelled, it sends {', then '.join(compensations)}.")


def clock(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S}"
