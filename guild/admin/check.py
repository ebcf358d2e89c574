"""Finds the handlers of a live guild that a guild file's code could not replay. It only reads from Redis."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from time import monotonic
from typing import get_args

from guild.admin.dry_run import DryRun, Judgement, Verdict
from guild.client.locator import Locator
from guild.core.directory import Directory
from guild.core.envelope import read_entry
from guild.core.errors import BrokerError, NotFound, UnknownAgent, did_you_mean
from guild.core.log import get_logger
from guild.core.settings import MIB
from guild.handling.interfaces import Services
from guild.handling.mailbox import Delivery, Progress
from guild.handling.policies import Budget
from guild.outbound.catalog import Catalog, Edit, find_shards
from guild.outbound.clock import Clock
from guild.outbound.declarations import Hosting, declaration, describe
from guild.outbound.limiter import Limiter
from guild.spec.models import GuildSpec
from guild.spec.routes import Router
from guild.streams.broker import Broker
from guild.streams.commands import timers
from guild.streams.commands.worker_reads import WorkerReads
from guild.streams.connect.connector import Connector
from guild.streams.keys import Keys
from guild.streams.shards import Shards
from guild.worker.resources import Resources

_PAGE = 500
_EXAMPLES = 3
_MOST_FINDINGS = 100
_MOST_UNDECIDED = 100
"""Each costs the whole time limit, so after this many of one agent and type the rest are not tried."""

# What differs between messages that fail for one reason: instance keys, user ids and numbers.
_PARTICULARS = re.compile(r"/[^)]*\)|ask_user\([^)]*\)|\b[0-9a-f]*[0-9][0-9a-f]*\b")


@dataclass(frozen=True, slots=True)
class Example:
    agent: str
    """The instance, as `type/key`."""
    conversation_id: str


@dataclass(slots=True)
class Finding:
    """The messages of one agent and type that fail alike. `why` is that of the first example."""

    verdict: Verdict
    agent: str
    type: str
    why: str
    count: int = 0
    examples: list[Example] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Check:
    guild: str
    passed: bool
    counts: dict[Verdict, int]
    findings: list[Finding]
    """The most pressing verdict first, and within a verdict the most frequent."""


async def check(spec: GuildSpec, url: str | None, *, agents: Collection[str] = (), timeout: float) -> Check:
    """Replay each unfinished handler that has a journal, or only those of `agents`.

    It connects by itself, because opening a `Guild` with a spec may declare that spec.
    """
    known = [agent.id for agent in spec.agents]
    for agent in agents:
        if agent not in known:
            raise UnknownAgent(f"The guild has no agent {agent!r}.{did_you_mean(agent, known)}")
    async with AsyncExitStack() as exits:
        locator, keys, patience = Locator(spec, url), Keys(spec.id), spec.settings.redis_timeout
        exits.push_async_callback(locator.leave)
        connector = Connector(await locator.enter(memory_will_do=False), keys.prefix)
        exits.callback(connector.close)
        broker = Broker(connector, keys, timeout=patience, patience=patience)
        exits.push_async_callback(broker.close)
        resources = Resources()
        exits.push_async_callback(resources.close)
        exits.push_async_callback((shards := await find_shards(broker, spec.shards)).close)
        report = _Report()
        for shard in shards:
            await _Checker(spec, shard, shards, resources, report, timeout).run(agents)
        order = list(report.counts)
        findings = sorted(report.findings.values(), key=lambda each: (order.index(each.verdict), -each.count))
        return Check(spec.id, not findings, report.counts, findings)


@dataclass(slots=True)
class _Report:
    counts: dict[Verdict, int] = field(default_factory=lambda: dict.fromkeys(get_args(Verdict), 0))
    findings: dict[tuple[str, ...], Finding] = field(default_factory=dict)
    undecided: Counter[tuple[str, str]] = field(default_factory=Counter)


class _Checker:
    def __init__(
        self,
        spec: GuildSpec,
        broker: Broker,
        shards: Shards,
        resources: Resources,
        report: _Report,
        timeout: float,
    ) -> None:
        """It checks the handlers in `broker`'s shard."""
        self._resources = resources
        self._spec = spec
        self._broker = broker
        self._timeout = timeout
        self._hostings = {agent.id: Hosting.of(agent, spec) for agent in spec.agents}
        self._catalog = Catalog(broker, spec.settings)
        self._catalog.on_change = self._preview_directory
        self._live = Directory()
        self._cancelled: set[str] = set()
        self._failure: BaseException | None = None
        self._counts, self._findings, self._undecided = report.counts, report.findings, report.undecided
        self._services = Services(
            guild_id=spec.id,
            worker_id="check",
            settings=spec.settings,
            clock=Clock(),
            catalog=self._catalog,
            reads=WorkerReads(broker, shards),
            router=Router(spec.routes, spec.settings) if spec.routes else None,
            budget=Budget(spec.settings),
            cancelled=self._cancelled,
            journals={},
            log=get_logger(guild=spec.id),
            stamp=None,
            limiter=Limiter(spec.limits),
            fail=self._fail,
            is_worker_failure=self._is_own_failure,
        )

    def _preview_directory(self) -> None:
        """The handlers see the directory as it will be once a worker has declared this file."""
        catalog, spec = self._catalog, self._spec
        self._live, edit = catalog.directory, Edit(catalog.about.model_copy(deep=True))
        described = [describe(hosting, spec) for hosting in self._hostings.values()]
        declaration(spec, described, self._broker.keys, overwrite=True)(self._live, edit)
        catalog.directory = Directory(filter(None, {**self._live.agents, **edit.agents}.values()))

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error

    def _is_own_failure(self, error: BaseException) -> bool:
        """A read that fails says nothing about the handler, so it ends the check."""
        if isinstance(error, BrokerError) and self._broker.failing:
            self._fail(error)
        return error is self._failure

    async def run(self, agents: Collection[str]) -> None:
        services = self._services
        await self._catalog.refresh()
        if not self._catalog.generation:
            raise NotFound(f"Redis has no guild {self._spec.id!r} to check. Check the id and the URL.")
        now_ms, services.clock.skew_ms = await timers.guild_time(self._broker)
        services.clock.set(now_ms, monotonic())
        self._cancelled |= await services.reads.cancelled_conversations()
        for agent in self._live:
            if not agents or agent.id in agents:
                for partition in range(agent.partitions):
                    await self._check_partition(agent.id, partition)

    async def _check_partition(self, agent: str, partition: int) -> None:
        keys, reads, hosting = self._broker.keys, self._services.reads, self._hostings.get(agent)
        slots = asyncio.Semaphore((hosting and hosting.spec.concurrency) or self._spec.settings.concurrency)

        async def replay(delivery: Delivery, state: bytes | None) -> None:
            async with slots:
                if not self._failure:
                    self._note(agent, delivery, await self._judge(agent, partition, delivery, state))

        async for page in self._with_journals(agent, partition):
            while page:
                found = await reads.entries(keys.inbox(agent, partition), list(page), 4 * MIB)
                deliveries = []
                for entry_id, fields in zip(list(page), found, strict=False):
                    progress = page.pop(entry_id)
                    if fields:
                        deliveries.append(Delivery(entry_id, *read_entry(fields), progress))
                self._counts["finished"] += len(found) - len(deliveries)
                if deliveries:
                    if hosting:
                        await self._resources.supply(hosting, self._spec)
                    states = await reads.states(keys.state(agent, partition), [d.key for d in deliveries])
                    await asyncio.gather(*map(replay, deliveries, states))
                if self._failure:
                    raise self._failure

    async def _with_journals(self, agent: str, partition: int) -> AsyncIterator[dict[bytes, Progress]]:
        """The progress of the messages that have a journal, by entry id, a page at a time."""
        seen: set[bytes] = set()
        page: dict[bytes, Progress] = {}
        async for entry_id, record in self._broker.scan(self._broker.keys.progress(agent, partition)):
            if entry_id not in seen and (progress := Progress.from_json(record)).journal:
                seen.add(entry_id)
                page[entry_id] = progress
            if len(page) == _PAGE:
                yield page
                page = {}
        yield page

    async def _judge(self, agent: str, partition: int, delivery: Delivery, state: bytes | None) -> Judgement:
        if agent not in self._hostings:
            return Judgement(
                "unhosted",
                f"The file has no agent {agent!r}. If other workers host it, name your agents with --agent.",
            )
        if self._undecided[agent, delivery.head["type"]] >= _MOST_UNDECIDED:
            return Judgement("undecided", "These were not replayed, since so many like them were undecided.")
        dry_run = DryRun(self._hostings[agent], partition, delivery, state, self._services)
        return await dry_run.judge(self._timeout)

    def _note(self, agent: str, delivery: Delivery, judgement: Judgement) -> None:
        (verdict, why), name = judgement, delivery.head["type"]
        self._counts[verdict] += 1
        if verdict in ("ok", "finished"):
            return
        self._undecided[agent, name] += verdict == "undecided"
        key = (verdict, agent, name, _PARTICULARS.sub("", why))
        if key not in self._findings and len(self._findings) >= _MOST_FINDINGS:
            key, why = (verdict, agent, name, ""), f"For various reasons. The first is: {why}"
        finding = self._findings.setdefault(key, Finding(verdict, agent, name, why))
        finding.count += 1
        if len(finding.examples) < _EXAMPLES:
            finding.examples.append(Example(f"{agent}/{delivery.key}", delivery.head["conv"]))
