"""Cron schedules. One is kept as text: a time zone, a space and an expression."""

from collections.abc import Iterable
from datetime import datetime
from time import time

from guild.core.errors import DefinitionError

_FORM = 'Write minute, hour, day, month and weekday, as in @cron("0 9 * * 1-5").'


def schedule_of(expression: str, zone: str) -> str:
    """Raises `DefinitionError` unless this schedule has a next time."""
    if not isinstance(expression, str) or len(fields := expression.split()) != 5:
        raise DefinitionError(f"@cron needs an expression of five fields, not {expression!r}. {_FORM}")
    if not isinstance(zone, str) or zone.split() != [zone]:
        raise _unknown_zone(zone)
    schedule = " ".join([zone, *fields])
    _next_time(schedule, int(time()))
    return schedule


def next_ms(schedules: Iterable[str], after_ms: int) -> int:
    """The first time after this one that any of the schedules names."""
    return 1000 * min(_next_time(schedule, after_ms // 1000) for schedule in schedules)


def _next_time(schedule: str, after: int) -> int:
    # Only a guild that has a schedule pays for these imports.
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    from cronsim import CronSim, CronSimError

    name, _, expression = schedule.partition(" ")
    try:
        zone = ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise _unknown_zone(name) from None
    try:
        for each in CronSim(expression, datetime.fromtimestamp(after, zone)):
            # In the second pass of a repeated hour, cronsim offers times of the first pass, which are over.
            if each.timestamp() > after:
                return int(each.timestamp())
    except CronSimError as error:
        raise DefinitionError(f"@cron cannot read {expression!r}: {error}. {_FORM}") from None
    raise DefinitionError(f"@cron({expression!r}) would never run. Check its day, month and weekday.")


def _unknown_zone(zone: object) -> DefinitionError:
    return DefinitionError(
        f'@cron does not know the time zone {zone!r}. Give a name such as tz="Europe/Berlin". '
        "If this machine has no time zone database, install the package tzdata."
    )
