import asyncio

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    ChatRequest,
    Context,
    Guild,
    RemoteError,
    UserProxyAgent,
    event,
    rpc,
)
from tests.handling.puppets import (
    MESSAGES,
    Gate,
    Note,
    Puppet,
    bargain,
    deal,
    haggle,
    heard,
    look,
    pair,
    play,
    start,
)
from tests.support.guilds import spec_of
from tests.support.waiting import eventually

Open, Offer, Counter, Accept = (MESSAGES[edge] for edge in ("open", "offer", "counter", "accept"))


class Go(BaseModel):
    session: str = ""


def edges(moves):
    return [edge for _, edge, *_ in moves]


async def test_both_sides_see_one_session_from_start_to_end(url):
    async with Guild.run(pair(), url) as guild:
        opened = await start(guild, text="a pizza")
        assert (opened.peer, opened.role, opened.state) == ("seller/default", "initiator", "asking")
        await play(guild, "seller", opened.id, "offer", "12")
        buyer = await play(guild, "buyer", opened.id, "accept")
        seller = await look(guild, "seller", opened.id)

        assert (seller.peer, seller.role) == ("buyer/default", "responder")
        assert (buyer.state, buyer.open) == (seller.state, seller.open) == ("done", False)
        assert seller.history == buyer.history
        assert buyer.history == [
            (1, "open", "initiator", "a pizza"),
            (2, "offer", "responder", "12"),
            (3, "accept", "initiator", ""),
        ]
        assert edges((await heard(guild, "seller")).moves) == ["open", "accept"]


async def test_a_forbidden_move_raises_in_the_sender_and_sends_nothing(url):
    async with Guild.run(pair(), url) as guild:
        not_an_entry = await start(guild, edge="counter")
        session = (await start(guild)).id
        wrong_side = await play(guild, "buyer", session, "offer")
        wrong_order = await play(guild, "seller", session, "counter")
        await guild.wait_idle()

        assert {not_an_entry.error, wrong_side.error, wrong_order.error} == {"DialogueError"}
        assert "must wait for the peer" in wrong_side.detail
        assert "It can send Offer (offer)" in wrong_order.detail
        assert edges((await look(guild, "buyer", session)).history) == ["open"]
        assert edges((await heard(guild, "seller")).moves) == ["open"]
        assert (await heard(guild, "buyer")).moves == []


async def test_after_the_end_a_move_raises_dialogue_closed(url):
    async with Guild.run(pair(), url) as guild:
        session = await haggle(guild)
        await play(guild, "buyer", session, "accept")
        for agent in ("buyer", "seller"):
            assert (await play(guild, agent, session, "counter")).error == "DialogueClosed"


async def test_dialogue_closed_ends_a_handler_quietly(url):
    reached = []

    class Insistent(Puppet):
        @deal.on("accept")
        async def insist(self, message: Note, ctx: Context) -> None:
            reached.append("before")
            await ctx.dialogue.send(Counter())
            reached.append("after")

    async with Guild.run(spec_of(buyer=Puppet, seller=Insistent), url) as guild:
        await play(guild, "buyer", await haggle(guild), "accept")
        await guild.wait_idle()
        assert reached == ["before"]
        assert await guild.dead_letters() == []


@pytest.mark.parametrize(
    ("edge", "error"), [("accept", "StaleMove"), ("pause", "StaleMove"), ("counter", ""), ("quit", "")]
)
async def test_only_loops_and_anytime_moves_may_cross_a_move_of_the_peer(url, edge, error):
    async with Guild.run(pair(), url) as guild:
        session, gate = await haggle(guild), Gate("crossing")
        crossing = asyncio.create_task(play(guild, "buyer", session, edge, gate="crossing"))
        await gate.reached.wait()
        await play(guild, "seller", session, "counter", "a new price")
        gate.opened.set()

        assert (await crossing).error == error
        made = edges((await look(guild, "seller", session)).history)
        assert made == ["open", "offer", "counter", *([] if error else [edge])]
        if error:
            assert (await play(guild, "buyer", session, edge)).error == ""


async def test_an_extended_pattern_enforces_its_pause(url):
    async with Guild.run(pair(), url) as guild:
        session = await haggle(guild)
        assert (await play(guild, "seller", session, "pause")).state == "paused"
        assert (await play(guild, "buyer", session, "accept")).error == "DialogueError"
        await play(guild, "buyer", session, "resume")
        assert (await play(guild, "buyer", session, "accept")).state == "done"


async def test_many_sessions_between_two_agents_each_have_their_own_state(url):
    async with Guild.run(pair(), url) as guild:
        sessions = [view.id for view in await asyncio.gather(*(start(guild, text=str(n)) for n in range(12)))]
        await asyncio.gather(*(play(guild, "seller", session, "offer") for session in sessions[::2]))
        views = await asyncio.gather(*(look(guild, "buyer", session) for session in sessions))

        assert [view.state for view in views] == ["haggling", "asking"] * 6
        assert [view.history[0][3] for view in views] == [str(n) for n in range(12)]


async def test_the_history_keeps_the_latest_moves(url):
    async with Guild.run(pair(dialogue_history=3), url) as guild:
        session = await haggle(guild)
        for price in "abcd":
            view = await play(guild, "buyer", session, "counter", price)
        assert [(number, text) for number, _, _, text in view.history] == [(4, "b"), (5, "c"), (6, "d")]


async def test_moves_that_one_handler_makes_at_once_are_each_made_once(url):
    class Eager(Puppet):
        @rpc
        async def go(self, message: Go, ctx: Context) -> None:
            session = await ctx.resume_dialogue(message.session)
            await asyncio.gather(*(session.send(Counter(text=text)) for text in "abc"))

    async with Guild.run(spec_of(buyer=Eager, seller=Puppet), url) as guild:
        session = await haggle(guild)
        await guild.ask("buyer", Go(session=session))
        made = [text for *_, text in (await look(guild, "seller", session)).history[2:]]
        assert sorted(made) == ["a", "b", "c"]
        assert [text for *_, text in (await heard(guild, "seller")).moves[1:]] == made


async def test_a_handler_that_fails_after_its_move_does_not_make_it_again(url):
    class Clumsy(Puppet):
        @deal.on("open")
        async def offer(self, message: Note, ctx: Context) -> None:
            await ctx.dialogue.send(Offer())
            if ctx.attempt == 1:
                raise OSError("the till is stuck")

    async with Guild.run(spec_of(buyer=Puppet, seller=Clumsy), url) as guild:
        await start(guild)
        await guild.wait_idle()
        assert edges((await heard(guild, "buyer")).moves) == ["offer"]
        assert await guild.dead_letters() == []


async def test_retrying_an_old_move_does_not_make_later_ones_unseen(url):
    broken = True

    class Picky(Puppet):
        @deal.on("offer", retries=0)
        async def consider(self, message: Note, ctx: Context) -> None:
            if broken:
                raise OSError("the calculator is flat")

    async with Guild.run(spec_of(buyer=Picky, seller=Puppet), url) as guild:
        session = await haggle(guild)
        await play(guild, "seller", session, "counter")
        await guild.wait_idle()
        (letter,), broken = await guild.dead_letters(), False
        await guild.retry_dead(letter.id)
        assert (await play(guild, "buyer", session, "accept")).error == ""


async def test_a_session_resumes_after_each_side_moves_to_another_worker(redis_url):
    spec = pair()
    async with Guild.connect(spec, redis_url) as guild:
        async with Guild.run(spec, redis_url, agents=["buyer"]):
            session = (await start(guild)).id
        async with Guild.run(spec, redis_url, agents=["seller"]):
            await play(guild, "seller", session, "offer")
        async with Guild.run(spec, redis_url):
            view = await play(guild, "buyer", session, "accept")
    assert (view.state, edges(view.history)) == ("done", ["open", "offer", "accept"])


async def test_a_session_expires_while_one_side_is_down(redis_url, redis_server):
    spec = pair()

    def keys_of(session):
        return redis_server.call("KEYS", f"*{session}*")

    async with Guild.run(spec, redis_url, agents=["buyer"]) as guild:
        session = (await start(guild, idle=0.2)).id
        await eventually(lambda: expired(guild, "buyer"), 30)
        assert keys_of(session) == []
        assert keys_of((await start(guild)).id) != []

        async with Guild.run(spec, redis_url, agents=["seller"]):
            await eventually(lambda: expired(guild, "seller"), 30)
            for agent in ("buyer", "seller"):
                assert await expired(guild, agent) == [(session, "asking", False)]
                assert (await play(guild, agent, session, "offer")).error == "DialogueClosed"
            await guild.wait_idle()
            assert keys_of(session) == []
            assert await guild.dead_letters() == []


async def expired(guild, agent):
    return (await heard(guild, agent)).expired


async def test_the_idle_time_is_a_day_unless_the_settings_say_otherwise(url):
    assert pair().settings.dialogue_idle == 24 * 3600
    async with Guild.run(pair(dialogue_idle=0.05), url) as guild:
        session = (await start(guild)).id
        assert await eventually(lambda: expired(guild, "seller"), 30) == [(session, "asking", False)]


async def test_the_idle_time_counts_from_the_latest_move(url):
    times = {}

    class Slow(Puppet):
        @deal.on("open")
        async def offer(self, message: Note, ctx: Context) -> None:
            await ctx.sleep(0.4)
            before = ctx.now()
            await ctx.dialogue.send(Offer())
            times["moved"] = before

        @deal.on_expired
        async def too_late(self, message: Note, ctx: Context) -> None:
            times["expired"] = ctx.now()

    async with Guild.run(spec_of(buyer=Puppet, seller=Slow), url) as guild:
        await start(guild, idle=2)
        await eventually(lambda: "expired" in times, 30)
    assert (times["expired"] - times["moved"]).total_seconds() > 1.9


async def test_a_session_that_ended_goes_without_a_notice(url):
    async with Guild.run(pair(), url) as guild:
        session = await haggle(guild, idle=2)
        assert (await play(guild, "buyer", session, "accept")).state == "done"

        async def gone():
            return (await look(guild, "buyer", session)).error == "DialogueClosed"

        await eventually(gone, 30, interval=0.1)
        await guild.wait_idle()
        assert await expired(guild, "buyer") == await expired(guild, "seller") == []


class Canvasser(Agent):
    protocols = [deal]

    @rpc
    async def go(self, message: Go, ctx: Context) -> dict[str, str]:
        return {session.peer.type: session.id for session in await ctx.start_dialogues(deal, Open())}

    @deal.on("offer")
    @deal.on("counter")
    @deal.on("pause")
    @deal.on("resume")
    async def ignore(self, message: Note, ctx: Context) -> None:
        pass


async def test_opening_with_every_speaker_gives_each_a_session_of_its_own(url):
    async with Guild.run(spec_of(buyer=Canvasser, rival=Canvasser, one=Puppet, two=Puppet), url) as guild:
        sessions = await guild.ask("buyer", Go())
        assert sessions.keys() == {"one", "two"}
        await play(guild, "one", sessions["one"], "offer")
        assert (await look(guild, "two", sessions["two"])).state == "asking"
        assert "is not a side" in (await look(guild, "two", sessions["one"])).detail


async def test_the_same_dialogue_under_another_name_does_not_spoil_opening_with_every_speaker(url):
    twin = bargain.bind("twin", MESSAGES)

    class Twin(Agent):
        @twin.on("open")
        async def hear(self, message: Note, ctx: Context) -> None:
            pass

    async with Guild.run(spec_of(buyer=Canvasser, one=Puppet, twin=Twin), url) as guild:
        assert "one" in await guild.ask("buyer", Go())
        await guild.wait_idle()
        assert await guild.dead_letters() == []


async def test_a_session_needs_another_instance_that_speaks_the_dialogue(url):
    class Mute(Agent):
        @event
        async def go(self, message: Go, ctx: Context) -> None:
            pass

    async with Guild.run(spec_of(buyer=Puppet, mute=Mute), url) as guild:
        assert "mute does not speak 'deal'" in (await start(guild, to="mute")).detail
        assert "with itself" in (await start(guild, to="buyer")).detail
        assert (await start(guild, to="buyer/other")).peer == "buyer/other"
        assert (await look(guild, "buyer", "unheard-of")).error == "DialogueClosed"


async def test_ctx_dialogue_raises_outside_a_dialogue(url):
    class Lost(Agent):
        @rpc
        async def go(self, message: Go, ctx: Context) -> str:
            return ctx.dialogue.id

    async with Guild.run(spec_of(lost=Lost), url) as guild:
        with pytest.raises(RemoteError, match="DialogueError: This message is not a move"):
            await guild.ask("lost", Go())


async def test_defaults_take_the_edges_that_an_agent_leaves_out(url):
    easy, handled = bargain.bind("easy", MESSAGES), []

    @easy.default("open")
    async def list_price(agent, message, ctx):
        await ctx.dialogue.send(Offer(text=f"list price of {agent.id.type}"))

    @easy.default("offer")
    async def overridden(agent, message, ctx):
        handled.append("the default")

    class Seller(Agent):
        @easy.on("accept")
        async def sold(self, message: Note, ctx: Context) -> None:
            handled.append(message.text)

    class Buyer(Agent):
        @event
        async def go(self, message: Go, ctx: Context) -> None:
            await ctx.start_dialogue(easy, "seller", Open())

        @easy.on("offer")
        async def take(self, message: Note, ctx: Context) -> None:
            await ctx.dialogue.send(Accept(text=message.text))

    async with Guild.run(spec_of(buyer=Buyer, seller=Seller), url) as guild:
        await guild.send("buyer", Go())
        await guild.wait_idle()
    assert handled == ["list price of seller"]


async def test_a_move_belongs_to_the_user_whose_session_it_is(url):
    class Front(Puppet):
        @rpc
        async def chat(self, request: ChatRequest, ctx: Context) -> str:
            if request.text == "open":
                return (await ctx.start_dialogue(deal, "seller", Open())).id
            return await ctx.forward("seller", Go(session=request.text))

    class Clerk(Puppet):
        @rpc
        async def go(self, message: Go, ctx: Context) -> str:
            await (await ctx.resume_dialogue(message.session)).send(Offer())
            return "offered"

    proxy = (UserProxyAgent, {"properties": {"default_target": "front"}})
    async with Guild.run(spec_of(proxy=proxy, front=Front, seller=Clerk), url) as guild:
        session = (await guild.user("alice").ask("open")).text
        await guild.user("bob").ask(session)
        await guild.wait_idle()
        assert (await heard(guild, "front/alice")).users == ["alice"]
