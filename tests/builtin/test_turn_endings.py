"""Whatever an agent answers or tells, its turn ends and the next is answered."""

import pytest

from guild import (
    Agent,
    ChatRequest,
    FilePart,
    Guild,
    ImagePart,
    RawMessage,
    RemoteError,
    UserChatRequest,
    UserMessage,
    UserProxyAgent,
    rpc,
)
from guild.core.outcomes import FAILURE
from tests.support.guilds import spec_of

LIMIT = 20_000


def desk(first, **settings):
    class Desk(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx):
            return await first(ctx) if message.text == "first" else "fine"

    proxy = (UserProxyAgent, {"properties": {"default_target": "desk"}})
    return spec_of(
        settings={"max_message_bytes": LIMIT, "max_state_bytes": LIMIT, **settings}, proxy=proxy, desk=Desk
    )


def answering(answer):
    async def first(ctx):
        return answer

    return first


async def check_next_turn(user):
    assert (await user.ask("second", timeout=10)).text == "fine"
    assert await user.turns() == []


@pytest.mark.parametrize(
    "answer",
    [
        RawMessage("UserChatResponse", {"content": 5}),
        RawMessage(FAILURE, {"kind": "unheard of"}),
        RawMessage(FAILURE, {"kind": "refused", "message": "x" * (LIMIT - 40)}),
        "x" * (LIMIT - 10),
    ],
    ids=["bad response", "bad failure", "long refusal", "long text"],
)
async def test_an_answer_that_cannot_be_read_or_shown_ends_in_an_alert(url, answer):
    async with Guild.run(desk(answering(answer)), url) as guild:
        with pytest.raises(RemoteError, match="could not be answered"):
            await guild.user("al").ask("first", timeout=10)
        await check_next_turn(guild.user("al"))


@pytest.mark.parametrize(
    "answer",
    [UserMessage(content="7"), RawMessage("UserChatRequest", {"content": 7}), RawMessage("str", 7)],
    ids=["a user's message", "a bad one", "bad text"],
)
async def test_an_answer_of_any_other_type_is_shown_as_data(url, answer):
    async with Guild.run(desk(answering(answer)), url) as guild:
        assert "7" in (await guild.user("al").ask("first", timeout=10)).text
        await check_next_turn(guild.user("al"))


async def test_what_is_told_and_answered_cannot_overfill_the_state(url):
    async def first(ctx):
        await ctx.tell_user("\0" * 2000)
        return "\0" * 2000

    async with Guild.run(desk(first), url) as guild:
        await guild.user("al").ask("first", timeout=10)
        await check_next_turn(guild.user("al"))
        assert await guild.dead_letters() == []


async def test_a_turn_ends_when_its_agent_cancels_the_conversation(url):
    async def first(ctx):
        await ctx.cancel(ctx.conversation_id)
        return "gone"

    async with Guild.run(desk(first), url) as guild:
        await guild.user("al").send("first")
        await check_next_turn(guild.user("al"))


async def test_a_turn_ends_when_its_agent_tells_more_than_the_conversation_may_hold(url):
    async def first(ctx):
        for _ in range(30):
            await ctx.tell_user("more")
        return "done"

    async with Guild.run(desk(first, message_budget=10), url) as guild:
        await guild.user("al").send("first")
        await check_next_turn(guild.user("al"))


async def test_attachments_too_large_for_the_history_leave_a_note(url):
    large = "data:image/png;base64," + "A" * 200_000
    async with Guild.run(desk(None, max_message_bytes=10**6, max_state_bytes=10**6), url) as guild:
        await guild.user("al").ask(UserChatRequest(content=[ImagePart(url=large), FilePart(url="a.pdf")]))
        entry, _ = await guild.user("al").history()
    assert (entry.text, entry.parts) == ("[image not kept] [file not kept]", [])
