"""Prometheus metrics. They are worked out at each scrape, so handling a message does nothing for them.

A label is a guild, an agent or a word from a fixed list, and never anything that traffic can add to.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from guild.admin.status import AgentStatus, Status
from guild.admin.stuck import Kind
from guild.admin.traffic import OUTCOMES
from guild.worker.hosted_agent import HostedAgent
from guild.worker.worker import Worker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OF_HOSTED: dict[str, tuple[str, Callable[[HostedAgent], int]]] = {
    "partitions": ("Partitions that this worker holds.", lambda hosted: len(hosted.partitions)),
    "running": ("Handlers that hold a concurrency slot.", lambda hosted: len(hosted.scheduler.working)),
    "runnable": ("Instances that wait for a concurrency slot.", lambda hosted: len(hosted.scheduler.ready)),
    "blocked": (
        "Instances in memory that wait for an answer, a retry or newer code.",
        lambda hosted: len(hosted.scheduler.blocked),
    ),
    "sleeping": (
        "Waiting or parked handlers that are not in memory.",
        lambda hosted: sum(len(each.inbox.sleepers.records) for each in hosted.partitions.values()),
    ),
    "instances": (
        "Instances in memory.",
        lambda hosted: sum(len(partition.instances) for partition in hosted.partitions.values()),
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
    if worker and worker.tenure:
        yield _gauge(guild_id, "worker_revision", "The revision of its guild file.", worker.spec.revision)
        hosts = worker.tenure.agents.values()
        for name, (text, read) in _OF_HOSTED.items():
            yield _gauges(guild_id, f"worker_{name}", text, "agent", {h.id: read(h) for h in hosts})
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


def _gauge(guild_id: str, name: str, text: str, value: float) -> Metric:
    gauge = GaugeMetricFamily(f"guild_{name}", text, labels=["guild"])
    gauge.add_metric([guild_id], value)
    return gauge


def _gauges(guild_id: str, name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"guild_{name}", text, labels=["guild", label])
    for key, value in values.items():
        gauge.add_metric([guild_id, key], value)
    return gauge
