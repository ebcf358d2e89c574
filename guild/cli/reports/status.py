"""The report of `guild status`."""

import shlex
from datetime import datetime

from rich.text import Text

from guild.admin.limits import LimitStatus
from guild.admin.schedules import ScheduleStatus
from guild.admin.status import AgentStatus, ShardStatus, Status, WorkerStatus
from guild.admin.stuck import Stuck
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
    table,
    timing,
)

_NUMBERS = ("WORKERS", "BACKLOG", "WAITING", "OLDEST", "RATE/S", "HANDLED", "FAILURES", "DEAD")
_KIND_WIDTH = 10


def status_report(status: Status, source: str) -> Report:
    verdict = ("healthy", "green") if status.healthy else ("needs attention", "bold red")
    yield Text.assemble(line(status.name, "bold"), "  ", verdict, "  ", (clock(status.at), "dim"))
    yield BLANK
    if status.workers:
        rows = (_worker(worker, len(status.agents)) for worker in status.workers)
        yield table(
            ("WORKER", "HOST", "PID", "REVISION", "PARTITIONS", "AGENTS"),
            rows,
            numbers=("PID", "REVISION", "PARTITIONS"),
        )
    else:
        yield line("No worker is live.", "red")
    yield BLANK
    yield table(("AGENT", *_NUMBERS), (_agent(agent, status.at) for agent in status.agents), numbers=_NUMBERS)
    if status.sampled:
        yield line("There are too many to count by agent, so WAITING and DEAD may be too low.", "dim")
    if status.shards:
        yield BLANK
        columns = ("SHARD", "WORKERS", "BACKLOG", "OUTBOX BYTES", "OLDEST")
        yield table(columns, (_shard(shard, status.at) for shard in status.shards), numbers=columns[1:])
    if status.limits:
        yield BLANK
        yield table(("LIMIT", "RUNNING", "RATE", "WAITING"), map(_limit, status.limits), numbers=("WAITING",))
    if status.schedules:
        yield BLANK
        yield table(("SCHEDULE", "WHEN", "NEXT"), (_schedule(each, status.at) for each in status.schedules))
    yield BLANK
    yield line("What is stuck", "bold") if status.stuck else line("Nothing is stuck.")
    for stuck in status.stuck:
        yield from _stuck(stuck, status.at)
    if status.more_stuck:
        fates = "are parked, retry or wait" if status.parked else "retry or wait"
        yield line(f"{status.more_stuck:,} more {fates}. Raise --limit to list them.", "dim")
    if status.unread:
        unread = f"{counted(status.unread, 'waiting handler')} went unread, and may be parked."
        yield from hanging("", line(f"{unread} `guild check` replays them all.", "dim"))
    if status.parked:
        yield BLANK
        yield from _parked(status)
    if status.dead_letters:
        yield BLANK
        yield Text.assemble(
            (counted(status.dead_letters, "dead letter"), "red"), line(f": guild dead {shlex.quote(source)}")
        )
    if status.expired_dead_letters:
        yield line(f"{counted(status.expired_dead_letters, 'dead letter')} expired so far.", "dim")


def _parked(status: Status) -> Report:
    total = f"{'At least ' if status.unread else ''}{counted(status.parked, 'parked message')}"
    agents = ", ".join(f"{agent.parked:,} at {agent.id}" for agent in status.agents if agent.parked)
    remedy = (
        "Roll back, or put the change behind ctx.patched(). They go on when a worker with that code starts."
    )
    yield from hanging("", Text.assemble((total, "red"), line(f": {agents}. {remedy}")))


def _worker(worker: WorkerStatus, agents_in_guild: int) -> list[Text]:
    agents = "all" if len(worker.agents) == agents_in_guild else ", ".join(worker.agents)
    return [
        line(str(cell))
        for cell in (worker.id, worker.host, worker.pid, worker.revision, worker.partitions, agents)
    ]


def _agent(agent: AgentStatus, now: datetime) -> list[Text]:
    return [
        line(agent.id),
        line(str(agent.workers), "" if agent.workers else "red"),
        _number(agent.backlog),
        _number(agent.waiting),
        line(between(agent.oldest_at, now)) if agent.oldest_at else line("-", "dim"),
        line(f"{agent.rate:,.{0 if agent.rate >= 100 else 2}f}") if agent.rate else _number(0),
        _number(agent.handled),
        _number(agent.failures, "yellow"),
        _number(agent.dead_letters, "red"),
    ]


def _shard(shard: ShardStatus, now: datetime) -> list[Text]:
    if not shard.reachable:
        return [line(f"{shard.number} (away)", "red"), *[line("-", "dim")] * 4]
    oldest_at = min((outbox.oldest_at for outbox in shard.outboxes), default=None)
    return [
        line(str(shard.number)),
        line(str(shard.workers), "" if shard.workers else "red"),
        _number(shard.backlog),
        _number(sum(outbox.bytes for outbox in shard.outboxes)),
        line(between(oldest_at, now)) if oldest_at else line("-", "dim"),
    ]


def _limit(limit: LimitStatus) -> list[Text]:
    return [
        line(limit.name),
        line(f"{limit.running:,}" + (f" of {limit.concurrency:,}" if limit.concurrency else "")),
        line(f"{limit.used:,} of {limit.rate}") if limit.rate else line("-", "dim"),
        _number(limit.waiting, "yellow"),
    ]


def _schedule(schedule: ScheduleStatus, now: datetime) -> list[Text]:
    times = [f"every {duration(schedule.every)}"] if schedule.every else []
    times += (f"{expression} ({zone})" for zone, _, expression in (c.partition(" ") for c in schedule.crons))
    if schedule.next_at is None:
        following = line("once a worker starts", "dim")
    elif schedule.next_at < now:
        following = line(f"due {between(schedule.next_at, now)} ago", "yellow")
    else:
        following = line(f"{clock(schedule.next_at)}, in {between(now, schedule.next_at)}")
    if schedule.unhandled:
        following.append(", if its last tick has ended", "dim")
    return [line(f"{schedule.agent}.{schedule.method}"), line(", ".join(times)), following]


def _number(number: int, style: str = "") -> Text:
    return line(f"{number:,}", style if number else "dim")


def _stuck(stuck: Stuck, now: datetime) -> Report:
    facts = [
        line(stuck.agent, "bold"),
        line(stuck.type or ""),
        line(timing(stuck.kind, stuck.since, stuck.until, now), "dim"),
    ]
    yield Text.assemble(badge(stuck.kind, _KIND_WIDTH), Text("  ").join(filter(None, facts)))
    yield from hanging(" " * _KIND_WIDTH, line(stuck.why))
    if stuck.compensations:
        yield from hanging(" " * _KIND_WIDTH, compensating(stuck.compensations))
    if stuck.conversation_id:
        yield from hanging(" " * _KIND_WIDTH, line(f"conversation {stuck.conversation_id}", "dim"))
