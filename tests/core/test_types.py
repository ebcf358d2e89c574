"""What a type checker and the runtime make of a user's annotations."""

import asyncio
import subprocess
import sys
from typing import Generic, TypeVar

import pytest
from pydantic import BaseModel

from guild import Agent, BlockingGuild, Context, DefinitionError, Guild, Request, Settings, rpc
from guild.core.messages import encode
from guild.core.workflows.requests import expected_for
from tests.support.guilds import spec_of
from tests.support.processes import ROOT

T = TypeVar("T")


class Status(Request["Order"]):
    number: int = 1


class Order(BaseModel):
    number: int


class Relay(Request[list[Order]]):
    pass


class Shop(Agent):
    @rpc
    async def status(self, message: Status, ctx: Context) -> Order:
        return Order(number=message.number)

    @rpc
    async def relay(self, message: Relay, ctx: Context) -> list[Order]:
        return [Order(number=(await ctx.ask("shop/other", Status())).number + 1)]


def test_mypy_takes_the_right_uses_and_refuses_the_wrong_ones():
    """It shares the cache of the project's own mypy run, so it must have the same options."""
    command = [sys.executable, "-m", "mypy", "tests/core/typed_uses.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


async def test_a_request_needs_no_expect(redis_url):
    def blocking():
        with BlockingGuild.connect("test", redis_url) as guild:
            return guild.ask("shop", Status())

    async with Guild.run(spec_of(shop=Shop), redis_url) as guild:
        assert await guild.ask("shop", Relay()) == [Order(number=2)]
        assert await guild.ask("shop", Status(), expect=dict) == {"number": 1}
        assert await guild.ask_stream("shop", Status()).result() == Order(number=1)
        assert await asyncio.to_thread(blocking) == Order(number=1)


def test_a_request_is_plain_on_the_wire():
    assert encode(Status(number=1), Settings()) == ("Status", encode(Order(number=1), Settings())[1])


def test_the_answer_is_inherited():
    class Lookup(Request[T], Generic[T]):
        pass

    class Find(Lookup[Order]):
        pass

    class Urgent(Status):
        pass

    class Lost(Request["Nowhere"]):
        pass

    assert [expected_for(cls(), None) for cls in (Find, Urgent, Lookup)] == [Order, Order, None]
    with pytest.raises(DefinitionError, match="Nowhere"):
        expected_for(Lost(), None)
