"""A worker's resources, and the `env_file` that their properties often come from."""

import asyncio
import os
from contextlib import asynccontextmanager, contextmanager
from unittest import mock

import pytest
from pydantic import BaseModel

from guild import Agent, AgentBuilder, Context, Guild, GuildBuilder, GuildError, SpecError, resource, rpc
from guild.admin.check import check
from guild.spec.files import load_spec
from guild.testing import GuildUnderTest
from tests.support.processes import run_guild as run_command


class Read(BaseModel):
    wait: bool = False


class Order(Agent):
    db: str = resource("db")

    def __init__(self):
        self.first = self.db

    @rpc
    async def read(self, message: Read, ctx: Context) -> list[str]:
        if message.wait:
            await ctx.sleep("1d")
        return [self.first, self.db]


class Plain(Agent):
    pass


def plain(dsn):
    return dsn


async def awaited(dsn):
    return dsn


def generator(dsn):
    yield dsn


async def async_generator(dsn):
    yield dsn


def shop(factory, cls=Order):
    builder = GuildBuilder("shop").set_settings(lease="1s")
    if factory:
        builder.add_resource("db", factory, {"dsn": "s3cret"})
    for agent in (AgentBuilder(cls).set_id("order"), AgentBuilder(Plain)):
        builder.add_agent_spec(agent.build_spec())
    return builder.build_spec()


@pytest.fixture
def pool():
    @asynccontextmanager
    async def pool(dsn):
        pool.events.append(("enter", asyncio.current_task()))
        yield dsn
        pool.events.append(("leave", asyncio.current_task()))

    pool.events = []
    return pool


@pytest.mark.parametrize(
    "factory",
    [
        plain,
        awaited,
        generator,
        async_generator,
        contextmanager(generator),
        asynccontextmanager(async_generator),
    ],
)
async def test_each_kind_of_factory(factory):
    async with GuildUnderTest(shop(factory), replay=True) as guild:
        assert await guild.ask("order", Read()) == ["s3cret", "s3cret"]


async def test_one_resource_outlasts_instances_and_tenures(pool, redis_url, redis_server):
    class Closing(Order):
        async def close(self):
            pool.events.append(("close", None))

    async with Guild.run(shop(pool, Closing), redis_url) as guild:
        await guild.ask("order/1", Read())
        tenure = guild._worker.tenures[0]
        with redis_server.client() as client:
            assert not any(
                "s3cret" in str(client.hgetall(f"guild:{{shop}}:{key}"))
                for key in ("meta", "directory", "workers")
            )
            client.flushall()
        await guild.ask("order/2", Read())
        assert guild._worker.tenures[0] is not tenure
    entered, *between, left = pool.events
    assert (entered[0], left) == ("enter", ("leave", entered[1]))
    assert set(between) == {("close", None)}


async def test_only_a_worker_that_needs_it_opens_it(pool):
    async with Guild.run(shop(pool), "memory://", agents=["plain"]) as guild:
        assert pool.events == []
        await guild.register("late", Order)
        await guild.register("later", Order)
        assert await guild.ask("late", Read()) == ["s3cret", "s3cret"]
    assert [what for what, _ in pool.events] == ["enter", "leave"]


async def test_a_given_object_takes_its_place(pool):
    for guild in (
        Guild.run(shop(pool), "memory://", resources={"db": "fake"}),
        GuildUnderTest(shop(None), resources={"db": "fake"}),
    ):
        async with guild:
            assert await guild.ask("order", Read()) == ["fake", "fake"]
    with pytest.raises(GuildError, match="Did you mean 'db'"):
        await GuildUnderTest(shop(pool), resources={"dbs": "fake"}).__aenter__()
    assert pool.events == []


async def test_a_worker_does_not_start_without_it(pool):
    class Both(Order):
        mail: str = resource("mail")

    def broken():
        raise OSError("no route")

    with pytest.raises(SpecError, match="uses the resource 'db'"):
        await Guild.run(shop(None), "memory://").__aenter__()
    builder = GuildBuilder("shop").add_resource("db", pool, {"dsn": ""}).add_resource("mail", broken)
    spec = builder.add_agent_spec(AgentBuilder(Both).build_spec()).build_spec()
    with pytest.raises(GuildError, match=r"'mail' could not be opened.*no route"):
        await Guild.run(spec, "memory://").__aenter__()
    assert [what for what, _ in pool.events] == ["enter", "leave"]


async def test_a_check_has_the_resources(pool, redis_url):
    async with Guild.run(shop(plain), redis_url) as guild:
        guild.ask_stream("order", Read(wait=True))
        await guild.ask("order/other", Read())
        await guild.wait_idle()
    assert (await check(shop(pool), redis_url, timeout=10)).counts["ok"] == 1
    assert [what for what, _ in pool.events] == ["enter", "leave"]


def test_validate_names_what_is_missing(tmp_path):
    (tmp_path / "store.py").write_text(
        "from guild import *\nclass Order(Agent):\n    db = resource('db')\ndef pool(dsn): ...\n"
    )
    (file := tmp_path / "shop.yaml").write_text(
        "id: shop\nresources:\n  dbs: {factory: store.pool, properties: {dns: x}}\n"
        "  mail: {factory: store.mail}\nagents:\n  - {id: order, class_name: store.Order}\n"
    )
    arguments, factory, missing = run_command("validate", file).stderr.splitlines()
    assert ":3:" in arguments and "'dsn'" in arguments
    assert ":4:" in factory and "no function or class 'mail'" in factory
    assert ":6: Order.db uses the resource 'db'" in missing


@mock.patch.dict(os.environ, SHOP_REAL="real")
def test_env_file(tmp_path):
    (file := tmp_path / "shop.yaml").write_text(
        "id: shop\nname: ${SHOP_REAL}\nenv_file: .env\n"
        "resources: {db: {factory: a.b, properties: {dsn: '${SHOP_DSN:-none}'}}}\n"
    )
    assert load_spec(file).resources["db"].properties == {"dsn": "none"}
    (tmp_path / ".env").write_bytes(b"A=\xff")
    with pytest.raises(SpecError, match=r":3: Cannot read .*\.env"):
        load_spec(file)
    (tmp_path / ".env").write_text("SHOP_REAL=file\nSHOP_DSN=s3cret\n")
    file.write_text(file.read_text().replace(":-none", ""))
    spec = load_spec(file)
    assert (spec.name, spec.resources["db"].properties) == ("real", {"dsn": "s3cret"})
    assert "s3cret" not in repr(spec) + spec.model_dump_json()
    assert GuildBuilder.from_file(file).build_spec() == spec
    del os.environ["SHOP_DSN"]
    GuildBuilder("shop").set_env_file(tmp_path / ".env").build_spec()
    assert os.environ["SHOP_DSN"] == "s3cret"
