import asyncio
import textwrap

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    Context,
    DialogueError,
    Guild,
    NoSpeakers,
    Protocol,
    ProtocolError,
    RemoteError,
    event,
    message_type,
    rpc,
)
from tests.handling.puppets import MESSAGES, Puppet, deal, heard
from tests.support.guilds import spec_of


class Notice(BaseModel):
    text: str


@message_type("Notice")
class SignedNotice(BaseModel):
    text: str
    signature: str


class Announce(BaseModel):
    by_digest: bool = False


class Board(BaseModel):
    notices: list[str] = []


notices = Protocol("notices", "1.0", {Notice: None})
signed_notices = Protocol("notices", "2.0", {SignedNotice: None})


class Reader(Agent):
    protocols = [notices]
    state: Board

    @event
    async def read(self, notice: Notice, ctx: Context) -> None:
        self.state.notices.append(notice.text)


class Crier(Reader):
    @rpc
    async def announce(self, order: Announce, ctx: Context) -> list[str]:
        protocol = notices.digest if order.by_digest else notices
        return [str(each) for each in await ctx.broadcast(protocol, Notice(text="hear ye"))]


class Bystander(Reader):
    protocols = []


class Notary(Agent):
    protocols = [signed_notices]

    @event
    async def read(self, notice: SignedNotice, ctx: Context) -> None:
        pass


async def boards(guild):
    await guild.wait_idle()
    states = {agent.id: await guild.state(agent.id) for agent in await guild.directory()}
    return {agent: state["notices"] for agent, state in states.items() if state and state["notices"]}


@pytest.mark.parametrize("by_digest", [False, True])
async def test_a_broadcast_reaches_every_other_speaker_and_returns_them(url, by_digest):
    async with Guild.run(spec_of(crier=Crier, a=Reader, b=Reader, c=Bystander), url) as guild:
        assert await guild.ask("crier", Announce(by_digest=by_digest)) == ["a/default", "b/default"]
        assert await boards(guild) == {"a": ["hear ye"], "b": ["hear ye"]}


async def test_a_client_broadcasts_once_per_idempotency_key(url):
    async with Guild.run(spec_of(a=Reader, b=Reader, c=Bystander), url) as guild:
        for _ in range(2):
            receipt = await guild.broadcast(notices, Notice(text="once"), idempotency_key="k")
            assert receipt.recipients == (AgentId("a"), AgentId("b"))
        assert await boards(guild) == {"a": ["once"], "b": ["once"]}


async def test_a_handler_that_fails_broadcasts_nothing(url):
    class Hoarse(Agent):
        @rpc
        async def announce(self, order: Announce, ctx: Context) -> None:
            await ctx.broadcast(notices, Notice(text="hear"))
            raise OSError("no voice")

    async with Guild.run(spec_of(crier=Hoarse, a=Reader), url) as guild:
        with pytest.raises(RemoteError, match="no voice"):
            await guild.ask("crier", Announce())
        assert await boards(guild) == {}


async def test_it_says_so_when_nobody_speaks_the_protocol(url):
    async with Guild.run(spec_of(crier=Crier), url) as guild:
        with pytest.raises(RemoteError, match="NoSpeakers: No other agent speaks 'notices'"):
            await guild.ask("crier", Announce())
        await guild.register("late", Reader)
        assert await guild.ask("crier", Announce()) == ["late/default"]


async def test_it_names_those_who_speak_the_name_with_another_digest(redis_url, caplog):
    async with Guild.run(spec_of(notary=Notary), redis_url) as guild:
        with pytest.raises(NoSpeakers, match=r"another digest by notary \(version 2\.0"):
            await guild.broadcast(notices, Notice(text="anyone?"))
        async with Guild.run(spec_of(a=Reader), redis_url):
            receipt = await guild.broadcast(notices, Notice(text="now"))
    assert receipt.recipients == (AgentId("a"),)
    assert any("another digest" in line and "notary" in line for line in caplog.messages)


async def test_a_message_outside_the_protocol_is_refused(url):
    async with Guild.run(spec_of(a=Reader), url) as guild:
        with pytest.raises(ProtocolError, match="Announce is not part of 'notices'"):
            await guild.broadcast(notices, Announce())


async def test_one_bad_broadcast_does_not_fail_the_sends_beside_it(url):
    async with Guild.run(spec_of(a=Reader), url) as guild:
        bad, good = await asyncio.gather(
            guild.broadcast(signed_notices, SignedNotice(text="x", signature="y")),
            guild.broadcast(notices, Notice(text="good")),
            return_exceptions=True,
        )
        assert isinstance(bad, NoSpeakers)
        assert good.recipients == (AgentId("a"),)
        assert await boards(guild) == {"a": ["good"]}


async def test_broadcasting_a_dialogue_opens_sessions_but_only_from_an_agent(url):
    class Opener(Puppet):
        @rpc
        async def announce(self, order: Announce, ctx: Context) -> list[str]:
            return [each.type for each in await ctx.broadcast(deal, MESSAGES["open"]())]

    async with Guild.run(spec_of(opener=Opener, a=Puppet, b=Puppet), url) as guild:
        assert await guild.ask("opener", Announce()) == ["a", "b"]
        await guild.wait_idle()
        (one,), (other,) = [(await heard(guild, agent)).moves for agent in "ab"]
        assert one[0] != other[0]
        with pytest.raises(DialogueError, match="start_dialogues"):
            await guild.broadcast(deal, MESSAGES["open"]())


async def test_a_supplier_started_later_from_another_file_gets_the_next_broadcast(redis_url, tmp_path):
    (tmp_path / "late_supplier.py").write_text(
        textwrap.dedent("""
        from pydantic import BaseModel
        from guild import Agent, Protocol, event

        class Notice(BaseModel):
            "The supplier's own copy, which has grown a field."
            urgent: bool = False
            text: str

        class Board(BaseModel):
            notices: list[str] = []

        class Supplier(Agent):
            protocols = [Protocol("notices", "1.1", {Notice: None})]
            state: Board

            @event
            async def read(self, notice: Notice, ctx):
                self.state.notices.append(notice.text)
        """)
    )
    file = tmp_path / "supplier.yaml"
    file.write_text("id: town\nagents: [{id: supplier, class_name: late_supplier.Supplier}]")

    async with Guild.run(spec_of(id="town", crier=Crier, a=Reader), redis_url) as guild:
        assert await guild.ask("crier", Announce()) == ["a/default"]
        async with Guild.run(file, redis_url):
            assert await guild.ask("crier", Announce()) == ["a/default", "supplier/default"]
            await guild.broadcast(notices, Notice(text="from outside"))
            board = await boards(guild)
    assert sorted(board["supplier"]) == ["from outside", "hear ye"]
