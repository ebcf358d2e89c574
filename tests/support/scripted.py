"""Small agents for the tests of waiting handlers. Each test writes only the handler that it is about."""

import asyncio
from typing import Any

import redis
from pydantic import BaseModel

from guild import Agent, Context, Guild, Refused, UserProxyAgent, event, message_handler, rpc
from guild.api.operations import admin_of
from tests.support.guilds import spec_of


class Go(BaseModel):
    text: str = ""


class Note(BaseModel):
    text: str = ""


class Resume(BaseModel):
    pass


class Notes(BaseModel):
    texts: list[str] = []


class Count(BaseModel):
    total: int = 0


class Peer(Agent):
    """Keeps all that it is sent or asked, so that its state shows a lost or doubled message."""

    state: Notes

    @event
    async def keep(self, message: Note, ctx: Context) -> None:
        self.state.texts.append(message.text)

    @rpc
    async def answer(self, message: Note, ctx: Context) -> Note:
        if message.text == "refuse":
            raise Refused("not today")
        if message.text == "fail":
            raise KeyError("broken")
        self.state.texts.append(message.text)
        if message.text.startswith("hold"):
            await ctx.wait_for(Resume)
        return Note(text=message.text.upper())


def scripted(script, **options):
    """An agent that hands each `Go` to `script(state, message, ctx)`. `options` are the handler's."""

    class Scripted(Agent):
        state: Notes

        @message_handler(**options)
        async def go(self, message: Go, ctx: Context) -> Any:
            return await script(self.state, message, ctx)

    return Scripted


def guild_of(script, *, settings=None, **options):
    """The script as `main`, beside a `peer` and a user proxy."""
    return spec_of(settings=settings, main=scripted(script, **options), peer=Peer, proxy=UserProxyAgent)


async def notes(guild, agent="peer"):
    return (await guild.state(agent) or {}).get("texts", [])


async def parked(guild):
    """What `guild status` says of the parked messages."""
    return [each for each in (await admin_of(guild).status()).stuck if each.kind == "parked"]


async def across_a_restart(spec, url, *, before=None, between=None):
    """Ask `main` to go, replace the worker while it waits for a `Resume`, and return the answer.

    `before` and `between` get the client: while the first worker runs, and while none does.
    """
    async with Guild.connect(spec, url) as client:
        answer = client.ask_stream("main", Go(), timeout=20)
        await client.send("peer/first", Note())  # Sends keep their order, so the request is in Redis.
        async with Guild.run(spec, url):
            await client.wait_idle()
            if before:
                await before(client)
                await client.wait_idle()
        if between:
            await between(client)
        async with Guild.run(spec, url):
            await client.send("main", Resume())
            return await answer.result()


async def outcome_of(request):
    """The answer, or the error."""
    return (await asyncio.gather(request, return_exceptions=True))[0]


def leftovers(url):
    """The kinds of key that only an unfinished exchange may have."""
    passing = {"journal", "progress", "timers", "timer-data", "waiting", "questions", "delayed"}
    with redis.Redis.from_url(url, decode_responses=True) as client:
        kinds = {key: key.split(":")[2] for key in client.scan_iter("guild:*")}
        return {
            kind for key, kind in kinds.items() if kind in passing or (kind == "inbox" and client.xlen(key))
        }
