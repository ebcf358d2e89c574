"""The lines of `guild tail`, and the tree of `guild trace`."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from guild.admin.trace import Span, Trace
from guild.admin.traffic import Handled, Missed
from guild.cli.reports.layout import (
    BLANK,
    Report,
    badge,
    between,
    clock,
    compensating,
    counted,
    duration,
    hanging,
    line,
    timing,
)

_WIDEST_COLUMN = 32
_DEEPEST = 12
_OFFSET_WIDTH = 9


class TailLines:
    """Formats the lines of `guild tail`. Columns widen as needed, since later lines cannot be known."""

    def __init__(self) -> None:
        self._widths = [16, 12]

    def line(self, row: Handled | Missed) -> Text:
        if isinstance(row, Missed):
            return line(
                f"… {counted(row.missed, 'message')} left the log before this could show them", "yellow"
            )
        names = [line(row.agent, "bold"), line(row.type)]
        for column, name in enumerate(names):
            self._widths[column] = max(self._widths[column], min(name.cell_len, _WIDEST_COLUMN))
            name.pad_right(max(self._widths[column] - name.cell_len, 0))
        cells = [
            line(f"{row.at.astimezone():%H:%M:%S.%f}"[:-3], "dim"),
            line(row.conversation_id, "dim"),
            *names,
            badge(row.outcome, 7),
            line(f"{duration(row.ms / 1000):>5}"),
            line(f"attempt {row.attempt}" if row.attempt > 1 or row.outcome == "retried" else "", "yellow"),
            line(row.error),
        ]
        return Text("  ").join(filter(None, cells))


def trace_report(trace: Trace) -> Report:
    start = min((span.at for span in trace.spans), default=trace.at)
    facts = f"  {counted(len(trace.spans), 'message')}, from {clock(start)}"
    yield Text.assemble(
        line(trace.conversation_id, "bold"), (facts, "dim"), ("  cancelled" * trace.cancelled, "red")
    )
    if trace.truncated:
        yield line("It is too long to show whole, so its start is left out.", "yellow")
    if not trace.searched_all:
        yield line("The inboxes are too long to search whole, so queued messages may be missing.", "yellow")
    yield BLANK
    for span, (branch, below) in zip(trace.spans, _guides(trace.spans), strict=True):
        offset = f"+{between(start, span.at)}".rjust(_OFFSET_WIDTH - 1)
        if waits := span.unfinished:
            took = timing(waits.state, waits.since, waits.until, trace.at)
        else:
            took = duration(span.attempts[-1].ms / 1000)
        cells = Text("  ").join(
            [line(span.agent, "bold"), line(span.type), badge(span.state), line(took, "dim")]
        )
        yield Text.assemble((f"{offset}  {branch}", "dim"), cells)
        for note in _notes(span):
            yield from hanging(Text.assemble((" " * (_OFFSET_WIDTH + 1) + below, "dim")), note)


def _notes(span: Span) -> Iterator[Text]:
    if len(span.attempts) > 1 or any(attempt.error for attempt in span.attempts):
        for each in span.attempts:
            when = f"attempt {each.attempt} at {each.at.astimezone():%H:%M:%S}: "
            yield Text.assemble((when, "dim"), line(each.error) or badge(each.outcome))
    if waits := span.unfinished:
        if waits.why and not (span.state == "retrying" and span.attempts):
            yield line(waits.why)
        if waits.unhosted:
            yield line(f"No live worker hosts {waits.agent.partition('/')[0]}. Start one.", "red")
        if waits.compensations:
            yield compensating(waits.compensations)
    if span.dead_letter_id:
        yield line(f"dead letter {span.dead_letter_id}", "red")


def _guides(spans: Sequence[Span]) -> list[tuple[str, str]]:
    """Return the tree lines that go before each span and its notes. Indentation stops at a fixed depth."""
    guides = []
    continues: list[bool] = []  # By depth: whether a later span hangs from the same stem.
    for span in reversed(spans):
        depth = min(span.depth, _DEEPEST)
        continues += [False] * (depth + 2 - len(continues))
        stems = ["│  " if more else "   " for more in continues[1 : depth + 2]]
        branch = ("├─ " if continues[depth] else "└─ ") if depth else ""
        guides.append(("".join(stems[: max(depth - 1, 0)]) + branch, "".join(stems)))
        continues[depth:] = [True]
    return guides[::-1]
