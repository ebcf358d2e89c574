"""What one run does. The seed fixes the orders and the faults, but not how processes are scheduled."""

import random
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from tests.faults.chaos.accounts import Order

_WAYS = {"send": 60, "publish": 8, "ask": 8, "request": 8, "timer": 10, "journal": 6, "retry": 0.2}
_WAYS |= {"wait": 3, "race": 4}

_SLOW_SECONDS = 2


@dataclass(frozen=True)
class Plan:
    seed: int
    topology: str
    """`single`, `restarts`, `cluster`, `sentinel` or `shards`. With `-wait` behind, it sets `wait_replicas`.

    `shards` is a guild of three shards on a Cluster of three primaries, each with a replica. Two messages in
    three cross between shards, and each fault of a server strikes one of them.

    `restarts` is a single server too, but its faults strike only Redis, so no message may count as a crash.
    """
    faults: int
    messages: int
    """The run goes on until it has had at least this many of both."""
    gap: float = 0.4
    """The mean time between faults. Most last longer, so they overlap."""
    accounts: int = 48
    ways: dict[str, float] = field(default_factory=_WAYS.copy)
    step_seconds: float = 0.01
    only: tuple[str, ...] = ()
    """The kinds of fault, if not all that the topology has."""
    product: Path | None = None
    """A folder with a copy of the `guild` package, for the workers to run instead."""

    @property
    def family(self):
        return self.topology.removesuffix("-wait")

    @property
    def waits_for_replicas(self):
        return self.topology != self.family

    def chance(self, purpose):
        return random.Random(f"{self.seed} {self.topology} {purpose}")

    def orders(self, payer):
        """An account's orders, without end."""
        chance = self.chance(f"orders of {payer}")
        # A slow step lasts through several restarts of Redis.
        mix = {"slow": 0.3, **self.ways} if self.family == "restarts" else self.ways
        ways, weights = zip(*mix.items(), strict=True)
        seconds = {"journal": self.step_seconds, "race": self.step_seconds, "slow": _SLOW_SECONDS}
        for number in count():
            (way,) = chance.choices(ways, weights)
            route, account = [], payer
            for _ in range(chance.randint(1, 16) if way in ("send", "timer") else 1):
                # Few pairs of accounts deal with each other, so each pair has much to keep in order.
                route.append(account := (account + chance.choice((1, 5, 11))) % self.accounts)
            pause = chance.uniform(0.5, 1.5) * seconds.get(way, 0.3)
            yield Order(number=number, way=way, amount=chance.randrange(2, 10**9), route=route, pause=pause)
