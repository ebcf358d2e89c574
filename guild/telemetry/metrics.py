"""Prometheus metrics. They are worked out at each scrape, so handling a message does nothing for them.

A label is a guild, an agent or a word from a fixed list, and never anything that traffic can add to.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from guild.admin.status import AgentStatus, ShardStatus, Status
from guild.admin.stuck import Kind
from guild.admin.traffic import OUTCOMES
from guild.worker.partitions.instance import Instance
from guild.worker.partitions.partition import Partition
from guild.worker.partitions.scheduler import Scheduler
from guild.worker.worker import Worker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OF_HOSTED: dict[str, tuple[str, Callable[[Scheduler[Instance], list[Partition]], int]]] = {
    "partitions": ("Partitions that this worker holds.", lambda _, held: len(held)),
    "running": ("Handlers that hold a concurrency slot.", lambda scheduler, _: len(scheduler.working)),
    "runnable": ("Instances that wait for a concurrency slot.", lambda scheduler, _: len(scheduler.ready)),
    "blocked": (
        "Instances in memory that wait for an answer, a retry or newer code.",
        lambda scheduler, _: len(scheduler.blocked),
    ),
    "sleeping": (
        "Waiting or parked handlers that are not in memory.",
        lambda _, held: sum(len(partition.inbox.sleepers.records) for partition in held),
    ),
    "instances": (
        "Instances in memory.",
        lambda _, held: sum(len(partition.instances) for partition in held),
    ),
}
_OF_AGENT: dict[str, tuple[str, Callable[[AgentStatus], int]]] = {
    "workers": ("Live workers that host the agent.", lambda agent: agent.workers),
    "backlog": (
        "Unfinished messages: queued, running, retrying, waiting and parked.",
        lambda agent: agent.backlog,
    ),
    "waiting": ("Handlers that wait.", lambda agent: agent.waiting),
    "parked": ("Messages whose handlers no longer match their journals.", lambda agent: agent.parked),
    "retrying": ("Messages that failed and will be tried again.", lambda agent: agent.retrying),
    "dead_letters": ("Dead letters that are kept now.", lambda agent: agent.dead_letters),
}


def render(metrics: Iterable[Metric]) -> bytes:
    class Scrape(Collector):
        def collect(self) -> Iterable[Metric]:
            return metrics

    return generate_latest(Scrape())


def of_worker(guild_id: str, worker: Worker | None) -> Iterator[Metric]:
    """Call it on the worker's loop. There is no `worker` while it starts or drains."""
    ready = bool(worker and worker.healthy)
    yield _gauge(guild_id, "worker_ready", "1 if /readyz answers 200.", ready)
    if worker and worker.tenures:
        yield _gauge(guild_id, "worker_revision", "The revision of its guild file.", worker.spec.revision)
        hosted: dict[str, tuple[Scheduler[Instance], list[Partition]]] = {}
        for agent in (agent for tenure in worker.tenures for agent in tenure.agents.values()):
            hosted.setdefault(agent.id, (agent.scheduler, []))[1].extend(agent.partitions.values())
        for name, (text, read) in _OF_HOSTED.items():
            yield _gauges(
                guild_id,
                f"worker_{name}",
                text,
                "agent",
                {agent: read(*each) for agent, each in hosted.items()},
            )
    yield from ProcessCollector(registry=None).collect()


def of_guild(guild_id: str, status: Status | None) -> Iterator[Metric]:
    """The whole guild's metrics. Without a `status` they are left out, since zero would mislead."""
    yield _gauge(guild_id, "up", "1 if the guild's figures could be read from Redis.", status is not None)
    if status is None:
        return
    yield _gauge(guild_id, "workers", "Live workers.", len(status.workers))
    yield _gauge(guild_id, "dead_letters", "Dead letters that are kept now.", status.dead_letters)
    kinds = {each.kind for each in status.stuck}
    stuck = {kind: kind in kinds for kind in get_args(Kind) if kind != "waiting"}
    yield _gauges(guild_id, "stuck", "1 if something is stuck for this reason.", "reason", stuck)
    for name, (text, read) in _OF_AGENT.items():
        yield _gauges(guild_id, f"agent_{name}", text, "agent", {a.id: read(a) for a in status.agents})
    ages = {a.id: max((status.at - (a.oldest_at or status.at)).total_seconds(), 0) for a in status.agents}
    yield _gauges(
        guild_id, "agent_oldest_age_seconds", "Age of the oldest unfinished message.", "agent", ages
    )
    attempts = CounterMetricFamily(
        "guild_agent_attempts",
        "Attempts at messages, by how they ended.",
        labels=["guild", "agent", "outcome"],
    )
    for agent in status.agents:
        # Zeros too: `increase` misses the first failure of a series that begins with it.
        for outcome in OUTCOMES:
            attempts.add_metric([guild_id, agent.id, outcome], agent.outcomes.get(outcome, 0))
    yield attempts
    if status.shards:
        yield from _of_shards(guild_id, status)


def _of_shards(guild_id: str, status: Status) -> Iterator[Metric]:
    ages = {
        shard.number: max([0, *((status.at - each.oldest_at).total_seconds() for each in shard.outboxes)])
        for shard in status.shards
    }
    gauges: dict[str, tuple[str, Callable[[ShardStatus], float]]] = {
        "shard_up": ("1 if the shard could be read.", lambda shard: shard.reachable),
        "shard_backlog": ("Unfinished messages in the shard.", lambda shard: shard.backlog),
        "outbox_bytes": (
            "What the shard holds for others.",
            lambda s: sum(each.bytes for each in s.outboxes),
        ),
        "outbox_oldest_age_seconds": ("Age of the oldest entry in its outboxes.", lambda s: ages[s.number]),
    }
    for name, (text, read) in gauges.items():
        yield _gauges(guild_id, name, text, "shard", {str(each.number): read(each) for each in status.shards})


def _gauge(guild_id: str, name: str, text: str, value: float) -> Metric:
    gauge = GaugeMetricFamily(f"guild_{name}", text, labels=["guild"])
    gauge.add_metric([guild_id], value)
    return gauge


def _gauges(guild_id: str, name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"guild_{name}", text, labels=["guild", label])
    for key, value in values.items():
        gauge.add_metric([guild_id, key], value)
    return gauge
