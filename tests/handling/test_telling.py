"""How a deferred answer reaches a user and ends their turn."""

import asyncio

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    ChatRequest,
    Context,
    Deferred,
    Guild,
    InvalidValue,
    UserChatResponse,
    UserProxyAgent,
    event,
    rpc,
)
from tests.support.guilds import spec_of
from tests.support.scripted import Go


class Pending(BaseModel):
    requests: list[Deferred] = []


class Desk(Agent):
    scope = "shared"
    state: Pending

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str | Deferred:
        if message.text == "later":
            self.state.requests.append(deferred := ctx.defer())
            return deferred
        await self.release(Go(), ctx)
        return "for bob"

    @event
    async def release(self, message: Go, ctx: Context) -> None:
        await ctx.reply(self.state.requests.pop(), "for alice")


def desk_spec():
    return spec_of(desk=Desk, proxy=(UserProxyAgent, {"properties": {"default_target": "desk"}}))


async def test_a_deferred_answer_is_shown_to_its_asker_whoever_prompts_it(redis_url):
    async with Guild.run(desk_spec(), redis_url) as guild:
        await guild.user("alice").send("later")
        await guild.wait_idle(timeout=10)
        await guild.user("bob").send("now")
        await guild.wait_idle(timeout=10)
        for user in ("bob", "alice"):
            await guild.user(user).send("later")  # Marks the end of the events.
            shown = []
            async with asyncio.timeout(10):
                async for each in guild.user(user).events("0"):
                    if each.kind == "response":
                        shown.append(each.message.text)
                    elif each.kind == "message" and shown:
                        break
            assert shown == [f"for {user}"]


async def test_a_deferred_answer_from_a_conversation_without_a_user_ends_the_turn(redis_url):
    async with Guild.run(desk_spec(), redis_url) as guild:
        alice = guild.user("alice")
        await alice.send("later")
        await guild.wait_idle(timeout=10)
        await guild.send("desk", Go())
        await guild.wait_idle(timeout=10)
        assert await alice.turns() == []
        assert [entry.text for entry in await alice.history()] == ["later", "for alice"]


async def test_ending_a_turn_that_names_no_conversation_is_refused(url):
    class Screen(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            with pytest.raises(InvalidValue, match="names no conversation"):
                await ctx.show(
                    UserChatResponse(content="a"), ends=Deferred(message_id="a", conversation_id=None)
                )
            return "refused"

    spec = spec_of(screen=Screen, proxy=(UserProxyAgent, {"properties": {"default_target": "screen"}}))
    async with Guild.run(spec, url) as guild:
        assert (await guild.user("alice").ask("hello")).text == "refused"
