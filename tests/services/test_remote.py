import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
from fastapi import FastAPI, Response

from guild import (
    Agent,
    AskTimeout,
    Busy,
    Cancelled,
    Context,
    Guild,
    RawMessage,
    Refused,
    RemoteAgent,
    RemoteError,
    SpecError,
    UserProxyAgent,
    message_handler,
)
from guild.gateway import create_app
from guild.gateway.server import Server
from tests.services.exchange import exchange, is_whole
from tests.services.shop import Book, Do, Hold, Line, Place, Settled, Status, book, waiting_conversation
from tests.support.gateways import PATIENCE, SECRET, serving, token_for
from tests.support.guilds import spec_of
from tests.support.ports import HOST, Port
from tests.support.waiting import eventually


@pytest.fixture
def port():
    port = Port()
    yield port.number
    port.release()


@pytest.fixture
async def home(port, monkeypatch):
    """A guild in memory, whose agents stand for those of the shop at `port`."""
    monkeypatch.setenv("SHOP_TOKEN", token_for("home", allow=["agent:*"]))
    properties = {"url": f"http://{HOST}:{port}/", "token_env": "SHOP_TOKEN"}
    spec = spec_of(
        settings={"grace": 1, "retry_max_delay": 0.05, "partitions": 1},
        orders=(RemoteAgent, {"properties": properties | {"agent": "order"}, "topics": ["news"]}),
        desk=(RemoteAgent, {"properties": properties}),
        user_proxy=(UserProxyAgent, {"properties": {"default_target": "desk"}}),
    )
    async with Guild.run(spec, "memory://") as running:
        yield running


@pytest.fixture
async def site(guild, port):
    async with serving(guild, port=port) as served:
        yield served


async def placed(home, guild, key="default"):
    await home.ask(f"orders/{key}", Status(), timeout=PATIENCE)  # It leaves after all that was sent before.
    return [each.n for each in (await book(guild, key)).placed]


async def test_messages_and_answers_keep_their_classes(home, site, guild):
    order = Place(n=2**70, lines=[Line(sku="é", unitCount=3)])
    await home.send("orders/a/b ?&#é", order)
    assert (await home.ask("orders/a/b ?&#é", Status(), expect=(Settled, Book))).placed == [order]
    assert (await book(guild, "a/b ?&#é")).placed == [order]
    assert [await home.ask("orders", Do(what=what)) for what in ("text", "nothing", "")] == ["héllo", None, 3]


async def test_asks_keep_their_outcomes(home, site, guild):
    with pytest.raises(Refused, match=r"^Sold out$"):
        await home.ask("orders", Do(what="refuse"))
    with pytest.raises(RemoteError, match=r"^KeyError: 'shelf'$") as failed:
        await home.ask("orders", Do(what="fail"))
    assert failed.value.error_type == "KeyError"
    with pytest.raises(RemoteError, match="Use /send/Place"):
        await home.ask("orders", Place(n=1))

    held = asyncio.create_task(guild.ask("order/a", Hold()))
    waiting = asyncio.create_task(home.ask("orders/b", Hold()))
    conversations = [await eventually(lambda k=k: waiting_conversation(guild, k), PATIENCE) for k in "ab"]
    with pytest.raises(Busy):
        await home.ask("orders/a", Hold())
    for conversation, asking in zip(conversations, (held, waiting), strict=True):
        await guild.cancel(conversation)
        with pytest.raises(Cancelled):
            await asking


async def test_an_ask_ends_with_its_askers_timeout_and_does_not_start_later(home, guild, port):
    with pytest.raises(AskTimeout):
        await home.ask("orders", Do(what=""), timeout=0.3)
    await home.wait_idle(PATIENCE)
    async with serving(guild, port=port):
        assert await home.ask("orders", Do(what="")) == 1


async def test_an_ask_outlives_its_gateway_and_runs_once(home, guild, port, monkeypatch):
    monkeypatch.setattr("guild.gateway.server.GRACE", 0.01)
    async with serving(guild, port=port):
        asking = asyncio.create_task(home.ask("orders", Do(what="nap"), timeout=PATIENCE))
        await eventually(lambda: guild.state("order"), PATIENCE)
    async with serving(guild, port=port):
        assert await asking == 1
    assert (await book(guild)).calls == 1


@asynccontextmanager
async def impostor(port, status):
    """A server that is no gateway, as when a proxy has lost its route. It counts its calls."""
    app, calls = FastAPI(), []
    app.state.gateway = create_app("unused", "memory://", secret=SECRET).state.gateway
    app.post("/{path:path}")(lambda path: calls.append(path) or Response("<html>", status))
    server = Server(app, HOST, port)
    with server._socket:
        task = asyncio.create_task(server.serve([server._socket]))
        try:
            yield calls
        finally:
            server.should_exit = True
            await task


async def test_sends_wait_in_order_while_the_way_is_shut(home, guild, port, monkeypatch):
    for n in range(3):
        await home.send("orders", Place(n=n))
    for status in (200, 202, 404):
        async with impostor(port, status) as calls:
            await eventually(lambda: len(calls) > 3, PATIENCE)
    async with serving(guild, port=port, limits={"rate": 5, "burst": 2}) as site:
        good, seen = token_for("home", allow=["agent:order"]), site.app.state.gateway.rates
        await eventually(lambda: guild.state("order"), PATIENCE)
        assert await placed(home, guild) == [0, 1, 2]
        monkeypatch.setenv("SHOP_TOKEN", token_for("a user"))
        with pytest.raises(RemoteError, match="for services"):
            await home.ask("orders", Status())
        for n in range(3, 5):
            await home.send("orders", Place(n=n))
        owed = seen._full_at["a user"]
        await eventually(lambda: seen._full_at["a user"] > owed, PATIENCE)
        monkeypatch.setenv("SHOP_TOKEN", good)
        assert await placed(home, guild) == [0, 1, 2, 3, 4]
    assert await home.dead_letters() == []


async def test_a_message_that_can_never_fit_becomes_a_dead_letter_and_holds_up_no_other(home, site, guild):
    await home.send("orders", RawMessage("Place", {"n": "one"}))
    await home.send("orders", RawMessage("Unknown", {}))
    await home.publish("news", RawMessage("OfNoInterest", {}))
    await home.send("orders", Place(n=1))
    assert await placed(home, guild) == [1]
    first, second = await home.dead_letters()
    assert "is not of type 'integer'" in first.error
    assert "no handler for 'Unknown'" in second.error


async def test_users_do_not_share_the_other_guilds_instance(home, site):
    assert [(await home.user(name).ask("hi")).text for name in ("ann", "bob")] == ["ann: hi", "bob: hi"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"url": "shop.example"}, "whole address"),
        ({"url": "https://me:hunter2@shop.example"}, "address alone"),
        ({"token_env": "hunter2"}, "name of a variable"),
    ],
)
def test_bad_properties(change, said):
    with pytest.raises(SpecError, match=said) as caught:
        spec_of(a=(RemoteAgent, {"properties": {"url": "https://shop.example", "token_env": "T"} | change}))
    assert "hunter2" not in str(caught.value)


async def test_a_request_has_a_deadline_and_a_one_way_message_has_none():
    seen = []

    class Clock(Agent):
        @message_handler
        async def look(self, message: Hold, ctx: Context) -> None:
            seen.append(ctx.deadline and ctx.deadline - ctx.now())

    async with Guild.run(spec_of(clock=Clock), "memory://") as running:
        await running.send("clock", Hold())
        await running.ask("clock", Hold(), timeout="5m")
    assert seen == [None, timedelta(minutes=5)]


@pytest.mark.timeout(300)
async def test_two_guilds_count_to_each_other_while_their_processes_are_killed():
    found = await exchange(messages=400, kills=4)
    assert is_whole(found), found
    assert (found["arrived"], found["kills with messages under way"] > 0) == (400, True)
