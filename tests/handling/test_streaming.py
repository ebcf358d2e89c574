"""Pieces of an answer."""

import asyncio

import pytest

from guild import (
    Agent,
    ChatRequest,
    Chunk,
    Context,
    Forwarded,
    Guild,
    RemoteError,
    Reset,
    UserProxyAgent,
    rpc,
)
from tests.support.guilds import spec_of
from tests.support.scripted import Go, Resume, guild_of
from tests.support.waiting import eventually

TWO_ATTEMPTS = [Chunk("Let me see. "), Chunk("try 1"), Reset(), Chunk("try 2")]


class Front(Agent):
    @rpc
    async def take(self, message: ChatRequest | Go, ctx: Context) -> Forwarded:
        await ctx.stream("Let me see. ")
        return await ctx.forward("writer")


class Writer(Agent):
    @rpc(retries=1)
    async def write(self, message: ChatRequest | Go, ctx: Context) -> str:
        await ctx.stream(f"try {ctx.attempt}")
        if ctx.attempt == 1:
            raise ConnectionError
        return "the answer"


def desk(**settings):
    proxy = UserProxyAgent, {"properties": {"default_target": "front"}}
    return spec_of(settings=settings, front=Front, writer=Writer, proxy=proxy)


def shown(pieces):
    """Without the resets that clear nothing, which a worker that has just started may send."""
    kept = []
    for piece in pieces:
        if piece != Reset() or (kept and kept[-1] != Reset()):
            kept.append(piece)
    return kept


async def events_of_a_turn(events):
    seen = [await anext(events)]
    while not seen[-1].ends_turn:
        seen.append(await anext(events))
    return seen


async def test_pieces_arrive_in_order_before_the_handler_ends(url):
    seen = asyncio.Event()

    async def script(state, message, ctx):
        for number in range(300):
            await ctx.stream(f"{number} ")
        await seen.wait()
        return "whole"

    async with Guild.run(guild_of(script), url) as guild:
        answer = guild.ask_stream("main", Go())
        assert [await anext(answer) for _ in range(300)] == [Chunk(f"{number} ") for number in range(300)]
        seen.set()
        assert ([piece async for piece in answer], await answer.result()) == ([], "whole")


async def test_pieces_cross_workers_and_forwards_and_a_new_attempt_resets_them(redis_url):
    async with (
        Guild.run(desk(), redis_url, agents=["writer"]),
        Guild.run(desk(), redis_url, agents=["front", "proxy"]),
        Guild.connect("test", redis_url) as client,
    ):
        answer = client.ask_stream("front", Go())
        assert [piece async for piece in answer] == TWO_ATTEMPTS
        assert await answer.result() == "the answer"

        events = client.user("ann").events()
        await client.user("ann").send("hello")
        seen = await events_of_a_turn(events)
        assert shown(event.message for event in seen if event.kind in ("chunk", "reset")) == TWO_ATTEMPTS
        assert seen[-1].text == "the answer"


async def test_pieces_expire_and_never_enter_the_history(url):
    async with Guild.run(desk(piece_ttl=0.1), url) as guild:
        ann = guild.user("ann")
        await ann.ask("hello")
        assert [entry.text for entry in await ann.history()] == ["hello", "the answer"]

        async def only_the_turn_is_left():
            assert [event.kind for event in await events_of_a_turn(ann.events("0"))] == [
                "message",
                "response",
            ]
            return True

        await eventually(only_the_turn_is_left)


async def test_a_restart_resets_the_pieces(redis_url):
    async def script(state, message, ctx):
        await ctx.stream("before ")
        await ctx.wait_for(Resume)
        await ctx.stream("after")

    spec = guild_of(script)
    async with Guild.connect(spec, redis_url) as client:
        answer = client.ask_stream("main", Go())
        async with Guild.run(spec, redis_url):
            assert await anext(answer) == Chunk("before ")
        await client.send("main", Resume())
        async with Guild.run(spec, redis_url):
            assert [piece async for piece in answer] == [Reset(), Chunk("before "), Chunk("after")]


async def test_a_failure_ends_the_pieces_with_its_error(url):
    async def script(state, message, ctx):
        await ctx.agree()
        await ctx.step("write", ctx.stream, "half")
        raise ConnectionError

    async with Guild.run(guild_of(script), url) as guild:
        answer = guild.ask_stream("main", Go(), timeout=3300)
        assert await anext(answer) == Chunk("half")
        with pytest.raises(RemoteError, match="ConnectionError"):
            await anext(answer)


async def test_an_inner_ask_streams_nothing_to_the_outer_asker(url):
    async def script(state, message, ctx):
        await ctx.stream(message.text)
        if message.text == "outer":
            await ctx.ask("main/inner", Go(text="inner"))

    async with Guild.run(guild_of(script), url) as guild:
        assert [piece async for piece in guild.ask_stream("main", Go(text="outer"))] == [Chunk("outer")]
