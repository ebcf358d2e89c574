from contextlib import aclosing

import pytest

from guild import Agent, AgentBuilder, ChatRequest, Context, Guild, GuildBuilder, RawMessage, Refused, rpc
from tests.support.processes import ROOT
from tests.support.waiting import eventually

FILE = ROOT / "config/support.yaml"


@pytest.fixture
async def desk(url):
    async with Guild.run(FILE, url) as guild:
        yield guild


async def say(guild, user, text):
    answer = await guild.user(user).ask(text)
    await guild.wait_idle()
    return answer.text


async def last_heard(guild, user):
    await guild.wait_idle()
    return (await guild.user(user).history())[-1].text


async def test_each_message_reaches_the_desk_that_can_answer_it(desk):
    for said, answer in {
        "Hello": "I can help with orders and bills.",
        "Where is 1003?": "Order 1003, coffee grinder ($85): on its way.",
        "Order 4242": "You have no order 4242.",
        "My bill, please": "You were charged $375, and got $0 back.",
        "I want a refund": "Which order?",
        "Refund order 4242": "You have no order 4242.",
    }.items():
        assert (await say(desk, "ann", said)).startswith(answer)


async def test_the_list_of_orders_is_streamed(desk):
    pieces = []
    async with aclosing(desk.user("ann").events()) as events:
        await desk.user("ann").send("my orders")
        while not (event := await anext(events)).ends_turn:
            pieces += [event.text] if event.kind == "chunk" else []
    assert len(pieces) == 3
    assert "".join(pieces).strip() == event.text


async def test_a_small_refund_is_paid_at_once_and_only_once(desk):
    await say(desk, "ann@example.com/home", "refund 1001")
    assert "$40 for the kettle is on its way" in await last_heard(desk, "ann@example.com/home")
    assert await desk.user("manager").questions() == []
    assert (
        await say(desk, "ann@example.com/home", "refund 1001") == "The refund of order 1001 is already paid."
    )
    payout = await anext(desk.listen("payouts", after="0"))
    assert (payout.payload["customer"], payout.payload["amount"]) == ("ann@example.com/home", 40)


@pytest.mark.parametrize(
    ("approved", "news", "refunded"), [(True, "on its way back", 250), (False, "was not approved", 0)]
)
async def test_a_large_refund_waits_for_the_manager_while_the_chat_goes_on(desk, approved, news, refunded):
    await say(desk, "ann", "refund order 1002")
    (question,) = await desk.user("manager").questions()
    assert question.text == "Refund $250 to ann for order 1002, the espresso machine?"
    assert "The refund of order 1002 is pending." in await say(desk, "ann", "my bill")
    await desk.user("ann").cancel()

    await desk.user("manager").answer(question.id, approved)
    assert news in await last_heard(desk, "ann")
    assert f"got ${refunded} back" in await say(desk, "ann", "my bill")
    assert await say(desk, "ben", "my bill") == "You were charged $375, and got $0 back."


async def test_the_news_of_a_refund_comes_in_the_thread_that_asked_for_it(desk):
    thread = desk.user("ann").thread("kettle")
    await thread.ask("refund 1001")
    await desk.wait_idle()
    assert "on its way back" in (await thread.transcript())[-1].text
    assert await say(desk, "ann", "refund 1001") == "The refund of order 1001 is already paid."


async def test_a_forgotten_customer_is_still_paid_but_only_once_and_is_not_brought_back(desk):
    ann, manager = desk.user("ann"), desk.user("manager")
    await say(desk, "ann", "refund order 1002")
    await ann.forget()
    assert await say(desk, "ann", "refund order 1002") == "The refund of order 1002 is already pending."
    await ann.forget()

    (question,) = await manager.questions()
    await manager.answer(question.id, True)
    await desk.wait_idle()
    assert await ann.transcript() == []
    kept = [str(each) for agent in await desk.directory() async for each in desk.instances(agent.id)]
    assert [each for each in kept if "ann" in each] == ["refund/ann/1002"]
    record = await desk.state("refund/ann/1002")
    assert (record["status"], record["receipt"][:3]) == ("paid", "re_")

    assert await say(desk, "ann", "refund order 1002") == "The refund of order 1002 is already paid."
    assert "got $250 back" in await say(desk, "ann", "my bill")


async def test_a_refund_whose_manager_is_forgotten_is_declined(desk):
    await say(desk, "ann", "refund order 1002")
    await desk.user("manager").forget()
    assert "was not approved" in await last_heard(desk, "ann")


async def test_a_refund_that_the_manager_ignores_is_declined(url):
    spec = GuildBuilder.from_file(FILE).build_spec()
    impatient = {"properties": {"approval_timeout": 0.05}}
    agents = [agent.model_copy(update=impatient) if agent.id == "refund" else agent for agent in spec.agents]
    async with Guild.run(spec.model_copy(update={"agents": agents}), url) as guild:
        await say(guild, "ann", "refund order 1002")

        async def declined():
            return "was not approved" in await last_heard(guild, "ann")

        await eventually(declined)


@pytest.mark.parametrize(
    "tool", ["orders ListOrders", "orders FindOrder", "billing GetBill", "billing RequestRefund"]
)
async def test_a_tool_serves_only_the_user_of_the_conversation(tool):
    agent, name = tool.split()

    class Assistant(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            await ctx.ask(f"{agent}/{message.text}", RawMessage(name, {"number": 1001}))
            return "served"

    assistant = AgentBuilder(Assistant).set_user_facing().build_spec()
    spec = GuildBuilder.from_file(FILE).add_agent_spec(assistant).build_spec()
    async with Guild.run(spec, "memory://") as guild:
        with pytest.raises(Refused, match="another customer"):
            await guild.user("ann").ask("ben", target="assistant")
        assert (await guild.user("ann").ask("default", target="assistant")).text == "served"
