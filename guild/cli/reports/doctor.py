"""The report of `guild doctor`."""

from collections.abc import Iterable

from rich.text import Text

from guild.admin.doctor import Finding
from guild.cli.reports.layout import Report, badge, hanging, line

_LEVEL_WIDTH, _CHECK_WIDTH = 9, 13


def findings_report(findings: Iterable[Finding]) -> Report:
    margin = " " * (_LEVEL_WIDTH + _CHECK_WIDTH)
    for finding in findings:
        first, *rest = hanging(margin, line(finding.detail, most=2000))
        label = Text.assemble(
            badge(finding.level, _LEVEL_WIDTH), line(finding.check.ljust(_CHECK_WIDTH), "bold")
        )
        yield label + first[len(margin) :]
        yield from rest
        if finding.remedy:
            yield from hanging(margin, line(finding.remedy, "cyan"))
