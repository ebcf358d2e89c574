"""What one run does. The seed fixes each order's fate, but not how processes are scheduled."""

import random
from dataclasses import dataclass
from pathlib import Path

_FATES = {"good": 88, "sold out": 2, "bank down": 1, "declined": 5, "unanswered": 1, "unshippable": 3}
_CANCELLED = 0.15


@dataclass(frozen=True)
class Plan:
    seed: int
    orders: int
    kills: int
    shards: int = 1
    customers: int = 400
    """Each has one order open at a time."""
    rate: int = 100
    period: float = 0.5
    concurrency: int = 10
    """The bank's limit, with the rate and its period."""
    settle_within: float = 10
    backup: bool = True
    careless: bool = False
    """Whether the shop makes the mistakes that the audit is there to find."""
    product: Path | None = None
    """A folder with a copy of the `guild` package, for the workers to run instead."""
    family = "single"
    """The stage's topology."""

    def chance(self, purpose):
        return chance(self.seed, purpose)

    def cancel_of(self, order):
        """None, or the moment to cancel it: so many seconds after it is placed or the bank gets this call."""
        dice = self.chance(f"cancel {order}")
        moment = dice.choice(("place", "reserve", "charge", "ship")), dice.random() ** 3 * 0.5
        return moment if dice.random() < _CANCELLED else None


def chance(seed, purpose):
    return random.Random(f"{seed} {purpose}")


def fate(seed, order):
    return chance(seed, f"fate {order}").choices(list(_FATES), _FATES.values())[0]


def item_of(order):
    return f"item {int(order) % 20}"
