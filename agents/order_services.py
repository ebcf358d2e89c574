"""Stand-ins for the outside services of `orders.py`. They only print what a real one would do.

A real service must keep two promises. It acts once for one key, however often it is called. And an undo
names the key of what it undoes. If that call never arrived, the undo succeeds, and the key is refused
from then on.
"""

import random

from guild import Refused


class Bank:
    def __init__(self, failure_rate: float = 0) -> None:
        self.failure_rate = failure_rate

    async def charge(self, key: str, order: str, cents: int) -> str:
        """Returns the charge's id. The bank says later whether it was settled or declined."""
        if random.random() < self.failure_rate:
            raise ConnectionError("the bank did not answer")
        charge = f"ch_{key[:6]}"
        print(f"bank: charged {cents} cents for order {order} as {charge}", flush=True)
        return charge

    async def refund(self, key: str, order: str) -> None:
        print(f"bank: refunded order {order}", flush=True)


class Warehouse:
    async def reserve(self, key: str, order: str, item: str) -> None:
        if item == "unicorn":
            raise Refused("unicorns are sold out")
        print(f"warehouse: reserved a {item} for order {order}", flush=True)

    async def release(self, key: str, order: str) -> None:
        print(f"warehouse: released order {order}", flush=True)

    async def ship(self, key: str, order: str) -> None:
        print(f"warehouse: shipped order {order}", flush=True)

    async def recall(self, key: str, order: str) -> None:
        print(f"warehouse: recalled order {order}", flush=True)
