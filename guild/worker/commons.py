"""What a worker's tenures have in common, since its bounds hold for all the shards that it serves."""

import asyncio
import secrets
from weakref import WeakKeyDictionary

from guild.core.log import get_logger
from guild.handling.observer import Observer
from guild.handling.policies import Budget
from guild.outbound.courier import Courier
from guild.outbound.declarations import Hosting
from guild.outbound.limiter import Limiter
from guild.spec.models import GuildSpec
from guild.spec.routes import Router
from guild.streams.shards import Shards
from guild.worker.partitions.instance import Instance
from guild.worker.partitions.scheduler import LoadedWaiters, Scheduler


class Commons:
    def __init__(self, spec: GuildSpec, shards: Shards, observer: Observer | None) -> None:
        settings = spec.settings
        self.worker_id = secrets.token_hex(6)
        self.spec = spec
        self.observer = observer
        self.log = get_logger(guild=spec.id, worker=self.worker_id)
        self.router = Router(spec.routes, settings) if spec.routes else None
        self.shards = shards.twin(patience=None)
        """By which a tenure reaches the shards other than its own."""
        self.started = asyncio.Event()
        """Set once the start can no longer fail for want of Redis. Until then, no shard is joined."""
        self.courier: Courier | None = None
        if len(shards) > 1:
            watching = (observer.batch_class, observer.committed) if observer else (None, None)
            self.courier = Courier(self.shards, settings, *watching, perseveres=True)
        self.limiter = Limiter(spec.limits)
        self.budget = Budget(settings)
        self.waiters = LoadedWaiters(settings.max_loaded_waiting)
        self.suspect_alone = asyncio.Lock()
        """Held by the suspected poison message that runs by itself."""
        self._schedulers: WeakKeyDictionary[Hosting, Scheduler[Instance]] = WeakKeyDictionary()

    def scheduler(self, hosting: Hosting) -> Scheduler[Instance]:
        if hosting not in self._schedulers:
            settings = self.spec.settings
            concurrency = hosting.spec.concurrency or settings.concurrency
            self._schedulers[hosting] = Scheduler(concurrency, settings.max_instances)
        return self._schedulers[hosting]

    async def close(self) -> None:
        if self.courier:
            await self.courier.aclose()
        await self.shards.close()
