"""A handler's code changes while orders wait in it, with real workers."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

from guild import Guild
from guild.api.operations import admin_of
from tests.faults.agents.order import Paid, Place
from tests.faults.scenes import PATIENCE
from tests.support.processes import Processes, run_guild
from tests.support.scripted import leftovers
from tests.support.waiting import eventually


class Shop:
    def __init__(self, folder, url, processes):
        self.ledger = folder / "ledger"
        self.guild = None
        self._folder, self._url, self._processes = folder, url, processes
        self._revision, self._worker = 0, None

    def release(self, code):
        self._revision += 1
        classes = {"order": code, "warehouse": "Warehouse"}
        agents = [{"id": id, "class_name": f"tests.faults.agents.order.{cls}"} for id, cls in classes.items()]
        file = self._folder / f"{self._revision}.json"
        file.write_text(json.dumps({"id": "shop", "revision": self._revision, "agents": agents}))
        return file

    async def deploy(self, file):
        old, self._worker = self._worker, self._processes.worker(file, url=self._url, ready=False)
        await self._worker.ready()
        assert not old or await asyncio.to_thread(old.stop) == 0

    async def check(self, file):
        """The exit code, and the counts that are not zero."""
        ran = await asyncio.to_thread(run_guild, "check", file, "--json", url=self._url)
        return ran.returncode, {name: n for name, n in json.loads(ran.stdout)["counts"].items() if n}

    async def send(self, keys, message):
        await asyncio.gather(*(self.guild.send(f"order/{key}", message) for key in keys))

    async def reaches(self, *, waiting, parked):
        async def reached():
            status = await admin_of(self.guild).status()
            assert (status.waiting, status.parked) == (waiting, parked)
            return True

        await eventually(reached, PATIENCE, interval=0.2)

    async def assert_each_finished_once(self, keys, screened):
        async def all_shipped():
            return len((await self.guild.state("warehouse") or {"orders": []})["orders"]) >= len(keys)

        await eventually(all_shipped, PATIENCE, interval=0.1)
        await self.guild.wait_idle(PATIENCE)
        assert sorted((await self.guild.state("warehouse"))["orders"]) == sorted(keys)
        steps = [f"{step} {key}" for step in ("reserve", "pack") for key in keys]
        steps += [f"screen {key}" for key in screened]
        assert Counter(self.ledger.read_text().splitlines()) == Counter(steps)
        assert await self.guild.dead_letters() == []
        assert leftovers(self._url) == set()


@asynccontextmanager
async def shop_with_waiting(orders, folder, url):
    with Processes() as processes:
        shop = Shop(folder, url, processes)
        await shop.deploy(shop.release("Order"))
        async with Guild.connect("shop", url) as shop.guild:
            await shop.send(orders, Place(ledger=shop.ledger))
            await shop.reaches(waiting=len(orders), parked=0)
            yield shop


def named(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


async def test_a_thousand_orders_outlive_a_bad_deploy_and_its_fix(redis_url, tmp_path):
    old, new = named("old", 1000), named("new", 10)
    async with shop_with_waiting(old, tmp_path, redis_url) as shop:
        bad = shop.release("CarelessOrder")
        assert await shop.check(bad) == (1, {"parks": 1000})
        await shop.deploy(bad)
        await shop.send(old[:900], Paid())  # A handler is replayed only when it has something to do.
        await shop.reaches(waiting=100, parked=900)

        fix = shop.release("PatchedOrder")
        assert await shop.check(fix) == (0, {"ok": 1000})
        await shop.deploy(fix)
        await shop.reaches(waiting=100, parked=0)
        await shop.send(new, Place(ledger=shop.ledger))
        await shop.reaches(waiting=110, parked=0)
        assert await shop.check(shop.release("CarelessOrder")) == (1, {"ok": 10, "parks": 100})
        await shop.send(old[900:] + new, Paid())
        await shop.assert_each_finished_once(old + new, screened=new)


async def test_a_rollback_frees_the_old_orders_and_parks_those_that_the_new_code_began(redis_url, tmp_path):
    old, new = named("old", 50), named("new", 5)
    async with shop_with_waiting(old, tmp_path, redis_url) as shop:
        await shop.deploy(shop.release("CarelessOrder"))
        await shop.send(old, Paid())
        await shop.reaches(waiting=0, parked=50)
        await shop.send(new, Place(ledger=shop.ledger))
        await shop.reaches(waiting=5, parked=50)
        # The new orders made the step without asking for the patch, so that code does not suit them either.
        assert await shop.check(shop.release("PatchedOrder")) == (1, {"ok": 50, "parks": 5})

        rollback = shop.release("Order")
        assert await shop.check(rollback) == (1, {"ok": 50, "parks": 5})
        await shop.deploy(rollback)
        await shop.reaches(waiting=5, parked=0)
        await shop.send(new, Paid())
        await shop.reaches(waiting=0, parked=5)

        await shop.deploy(shop.release("CarelessOrder"))
        await shop.assert_each_finished_once(old + new, screened=new)
