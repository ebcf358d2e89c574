"""The report of `guild check`."""

from rich.text import Text

from guild.admin.check import Check
from guild.admin.dry_run import Verdict
from guild.cli.reports.layout import BLANK, Report, badge, counted, hanging, line
from guild.journal.replay import ADVICE

_VERDICT_WIDTH = 11
_FATES: dict[Verdict, str] = {
    "ok": "would go on",
    "parks": "would park",
    "unhosted": "unhosted",
    "undecided": "undecided",
}


def check_report(check: Check) -> Report:
    margin = " " * _VERDICT_WIDTH
    for finding in check.findings:
        facts = [line(finding.agent, "bold"), line(finding.type), line(counted(finding.count, "message"))]
        yield Text.assemble(badge(finding.verdict, _VERDICT_WIDTH), Text("  ").join(facts))
        yield from hanging(margin, line(finding.why, most=2000))
        for each in finding.examples:
            yield from hanging(margin, line(f"{each.agent}  conversation {each.conversation_id}", "dim"))
        yield BLANK
    counts = {fate: check.counts[verdict] for verdict, fate in _FATES.items()}
    fates = ", ".join(f"{count:,} {fate}" for fate, count in counts.items() if count)
    summary = (
        f"Checked {counted(sum(counts.values()), 'handler')}: {fates}." if fates else "No handler waits."
    )
    yield line(summary, "green" if check.passed else "bold red")
    if finished := check.counts["finished"]:
        yield line(f"{finished:,} more ended meanwhile.", "dim")
    if check.counts["parks"]:
        yield from hanging("", line(ADVICE))
