"""The contract of the user proxy, on real Redis and on `memory://`."""

import asyncio
from typing import Any

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    AlertLevel,
    AskTimeout,
    Cancelled,
    ChatRequest,
    Context,
    Guild,
    GuildError,
    ImagePart,
    Refused,
    RemoteError,
    Route,
    SystemAlert,
    TextPart,
    UserChatRequest,
    UserChatResponse,
    UserMessage,
    UserProxyAgent,
    event,
    rpc,
)
from tests.support.guilds import spec_of
from tests.support.waiting import eventually

IMAGE = ImagePart(url="data:image/png;base64,AAAA")


class Notes(BaseModel):
    texts: list[str] = []


class Teller(Agent):
    state: Notes
    gate = None

    @rpc
    async def chat(self, message: ChatRequest, ctx):
        self.state.texts.append(message.text)
        match message.text.split():
            case ["slow"]:
                await self.gate.wait()
            case ["boom"]:
                raise KeyError("internal detail")
            case ["model"]:
                return Notes(texts=["x"])
            case ["parts", *_]:
                return message.content
            case ["tell", user]:
                await ctx.tell_user("psst", user_id=user)
                await ctx.tell_user(SystemAlert(title="Sent", content="done"))
            case ["scatter", _]:
                await ctx.publish("said", self.state)
                await ctx.send("teller", self.state, delay=3600, detach=True)
                await ctx.send("teller", UserChatResponse(content=message.text))
        return f"{self.id} {'|'.join(entry.text[:8] for entry in message.history)}".strip()

    @event
    async def later(self, message: Notes, ctx): ...


@pytest.fixture(autouse=True)
def gate(monkeypatch):
    monkeypatch.setattr(Teller, "gate", asyncio.Event())
    return Teller.gate


def desk(routes=(), **props):
    proxy = (UserProxyAgent, {"properties": {"default_target": "teller", **props}})
    return spec_of(
        proxy=proxy, teller=Teller, loans=(Teller, {"user_facing": True}), vault=Teller, routes=routes
    )


async def next_of(events, kind):
    async for each in events:
        if each.kind == kind:
            return each
    raise AssertionError


@pytest.mark.parametrize("user_id", ["a@example.com", "auth0|5f/7:{x} é"])
async def test_a_message_goes_to_its_target_else_by_route_else_to_the_default(url, user_id):
    spec = desk(
        [{"from": "proxy", "when": '$contains(text, "gold")', "to": "vault"}], include_message_history=False
    )
    async with Guild.run(spec, url) as guild:
        user = guild.user(user_id)
        assert (await user.ask("gold", target="loans")).text == f"loans/{user_id}"
        assert (await user.ask("gold")).text == f"vault/{user_id}"
        assert (await user.ask("hello")).text == f"teller/{user_id}"
        assert (await user.ask("gold", target="teller")).text == f"teller/{user_id}"
        assert len(await user.history()) == 8


@pytest.mark.parametrize("target", ["vault", "loans/bob", "teller/bob", "proxy", "no such"])
async def test_a_user_can_name_only_what_faces_users(url, target):
    async with Guild.run(desk(), url) as guild:
        with pytest.raises(Refused, match="Choose from: teller, loans"):
            await guild.user("alice").ask("hi", target=target)
        assert await guild.user("alice").history() == []


async def test_the_proxy_sees_agents_come_and_go(url):
    async with Guild.run(desk(), url) as guild:
        user = guild.user("alice")
        async with Guild.run(spec_of(fresh=(Teller, {"user_facing": True})), url):
            assert (await user.ask("hi", target="fresh")).text == "fresh/alice"
        await guild.remove("fresh")
        assert "fresh" not in [agent.id for agent in (await guild.directory()).user_facing()]
        with pytest.raises(Refused):
            await user.ask("hi", target="fresh", timeout=10)


async def test_a_users_turns_run_in_order_and_hold_up_no_other_user(url, gate):
    async with Guild.run(desk(), url) as guild:
        alice = guild.user("alice")
        await alice.send("slow")
        second = asyncio.ensure_future(alice.ask("second"))
        assert (await guild.user("bob").ask("hi")).text == "teller/bob"
        assert not second.done()
        gate.set()
        assert (await second).text == "teller/alice slow|teller/a"


async def test_history_survives_a_restart_and_starts_with_a_whole_turn(url):
    spec = desk(max_history_messages=3, max_history_bytes=200)
    async with Guild.connect(spec, url) as client:
        user = client.user("al")
        async with Guild.run(spec, url):
            await user.ask("one")
            await user.ask("two")
        async with Guild.run(spec, url):
            assert (await user.ask("é" * 5000)).text == "teller/al two|teller/a"
        history = await user.history()
        assert [entry.role for entry in history] == ["user", "assistant"]
        assert history[0].text.startswith("éé")
        assert sum(len(entry.text.encode()) for entry in history) <= 200


async def test_an_absent_users_history_leaves_redis_when_it_is_too_old(url):
    async with Guild.run(desk(history_ttl=0.3), url) as guild:
        await guild.user("al").ask("hello")

        async def gone():
            return (await guild.state("proxy/al"))["history"] == []

        await eventually(gone)


async def test_models_and_parts_become_responses(url):
    async with Guild.run(desk(), url) as guild:
        user, parts = guild.user("al"), [TextPart(text="parts"), IMAGE]
        assert '"x"' in (await user.ask("model")).text
        assert (await user.ask(UserChatRequest(content=parts))).content == parts
        assert (await user.history())[-1].parts == parts


@pytest.mark.parametrize(("text", "error"), [("boom", RemoteError), ("slow", AskTimeout)])
async def test_a_failed_turn_is_an_alert_with_a_reference_and_the_next_goes_on(url, text, error):
    async with Guild.run(desk(turn_timeout=1.5), url) as guild:
        user = guild.user("al")
        events = user.events()
        failing, following = asyncio.ensure_future(user.ask(text)), asyncio.ensure_future(user.ask("next"))
        alert = await next_of(events, "alert")
        assert alert.ends_turn
        assert alert.message.level is AlertLevel.ERROR
        assert alert.conversation_id in alert.text
        with pytest.raises(error) as caught:
            await failing
        assert "internal detail" not in f"{alert.text} {caught.value}"
        assert (await following).text == f"teller/al {text}"


async def test_cancel_ends_the_open_and_the_queued_turns(url):
    async with Guild.run(desk(), url) as guild:
        user = guild.user("al")
        turns = [asyncio.ensure_future(user.ask(text)) for text in ("slow", "queued")]
        await eventually(user.history)
        await user.cancel()
        assert [type(each) for each in await asyncio.gather(*turns, return_exceptions=True)] == [
            Cancelled
        ] * 2
        await user.ask("after")
        assert await guild.state("teller/al") == {"texts": ["after"]}


@pytest.mark.parametrize("which", [0, 1], ids=["open", "queued"])
async def test_one_turn_is_cancelled_and_the_others_go_on(url, which):
    async with Guild.run(desk(), url) as guild:
        user = guild.user("al")
        turns = [(await user.send(text)).conversation_id for text in ("slow", "slow", "last")]
        await user.cancel(turns.pop(which))
        assert await user.turns() == turns
        await user.cancel(turns[0])
        await user.ask("after")
        assert await guild.state("teller/al") == {"texts": ["last", "after"]}


async def test_too_many_queued_turns_are_refused(url):
    async with Guild.run(desk(max_queued_turns=1), url) as guild:
        user = guild.user("al")
        await user.send("slow")
        await user.send("queued")
        with pytest.raises(Refused, match="Too many"):
            await user.ask("one more")
        await user.cancel()


async def test_what_is_told_reaches_that_user_alone(url):
    async with Guild.run(desk(), url) as guild:
        await guild.user("al").ask("tell bo")
        await guild.wait_idle()
        assert [entry.text for entry in await guild.user("bo").history()] == ["psst"]
        assert "psst" not in [entry.text for entry in await guild.user("al").history()]
        assert (await next_of(guild.user("al").events("0"), "alert")).message.title == "Sent"


async def test_a_proxy_with_a_user_id_serves_that_user_alone(url):
    async with Guild.run(desk(user_id="al"), url) as guild:
        assert (await guild.user("al").ask("hi")).text == "teller/al"
        with pytest.raises(GuildError, match="no user proxy that serves 'bo'"):
            await guild.user("bo").ask("hi")


async def test_forget_removes_the_users_instances_and_spares_others(url):
    async with Guild.run(desk(), url) as guild:
        for name in ("al", "bo"):
            await guild.user(name).ask("secret")
        await guild.user("al").send("slow")
        await guild.user("al").forget()
        assert await guild.user("al").history() == []
        assert await guild.state("teller/al") is None
        assert await guild.state("teller/bo") == {"texts": ["secret"]}
        assert (await guild.user("al").ask("again")).text == "teller/al"
        assert await guild.state("teller/al") == {"texts": ["again"]}


@pytest.mark.parametrize("workers_running", [True, False])
async def test_after_forget_redis_holds_nothing_that_the_user_said(redis_url, redis_server, workers_running):
    def holders(word):
        readers = {b"stream": ("XRANGE", "-", "+"), b"hash": ("HGETALL",), b"zset": ("ZRANGE", 0, -1)}
        with redis_server.client() as client:
            found = {key: readers.get(client.type(key)) for key in client.keys()}  # noqa: SIM118
            values = {key: client.execute_command(how[0], key, *how[1:]) for key, how in found.items() if how}
        return [key for key, value in values.items() if word in f"{key} {value}"]

    async with Guild.connect(desk(), redis_url) as client:
        user = client.user("zelda")
        async with Guild.run(desk(), redis_url):
            await user.ask("scatter xyzzy", idempotency_key="k")
            await user.ask("parts xyzzy", idempotency_key="l")
            await eventually(client.dead_letters)
            assert len(holders("xyzzy")) >= 6
            if workers_running:
                await user.forget()
        if not workers_running:
            await user.forget()
        await eventually(lambda: not holders("xyzzy"))
        assert not (workers_running and holders("zelda"))


async def test_a_message_for_a_users_proxy_or_a_chat_request_is_sent_in_their_name(url):
    async with Guild.run(desk(), url) as guild:
        said = UserMessage(content="hi", target=AgentId("loans"))
        assert (await guild.ask("proxy/bo", said, expect=UserChatResponse)).text == "loans/bo"
        await guild.ask("teller/al", ChatRequest(user_id="al", text="tell bo"))
        assert (await next_of(guild.user("al").events("0"), "alert")).message.title == "Sent"


async def test_an_ask_under_the_key_of_an_earlier_send_gets_that_turns_answer(url):
    async with Guild.run(desk(), url) as guild:
        await guild.user("al").send("hi", idempotency_key="k")
        assert (await guild.user("al").ask("hi", idempotency_key="k", timeout=10)).text == "teller/al"
        assert await guild.state("teller/al") == {"texts": ["hi"]}


async def test_what_agents_said_unprompted_stays_when_the_user_speaks(url):
    async with Guild.run(desk(max_history_messages=4), url) as guild:
        for _ in range(4):
            await guild.user("al").ask("tell bo")
        await guild.wait_idle()
        await guild.user("bo").ask("hi")
        assert [entry.role for entry in await guild.user("bo").history()][:3] == [
            "assistant",
            "assistant",
            "user",
        ]


async def test_a_subclass_can_save_and_load_the_state_itself(redis_url):
    class Marking(UserProxyAgent):
        async def save_state(self):
            return {**await super().save_state(), "marked": True}

    spec = spec_of(proxy=(Marking, {"properties": {"default_target": "teller"}}), teller=Teller)
    for text, answer in [("one", "teller/ann"), ("two", "teller/ann one|teller/a")]:
        async with Guild.run(spec, redis_url) as guild:
            assert (await guild.user("ann").ask(text)).text == answer
            assert (await guild.state("proxy/ann"))["marked"]


async def test_a_handler_that_takes_any_type_gets_a_chat_request(url):
    class Curious(Agent):
        @rpc
        async def chat(self, message: Any, ctx):
            return type(message).__name__

    spec = spec_of(proxy=(UserProxyAgent, {"properties": {"default_target": "curious"}}), curious=Curious)
    async with Guild.run(spec, url) as guild:
        assert (await guild.user("ann").ask("hi")).text == "ChatRequest"


async def test_a_turn_for_a_topic_survives_the_timeout_of_the_turn_before_it(redis_url):
    heard = []

    class Silent(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            await ctx.sleep(3600)
            return ""

    class Notes(Agent):
        @event
        async def note(self, message: ChatRequest, ctx: Context) -> None:
            heard.append(ctx.conversation_id)

    spec = spec_of(
        silent=Silent,
        notes=(Notes, {"topics": ["notes"]}),
        proxy=(UserProxyAgent, {"properties": {"default_target": "silent", "turn_timeout": 0.5}}),
        routes=[Route(when='text = "note"', topic="notes")],
    )
    async with Guild.run(spec, redis_url) as guild:
        alice = guild.user("alice")
        await alice.send("hello")
        receipt = await alice.send("note")
        async with asyncio.timeout(10):
            await anext(
                each
                async for each in alice.events("0")
                if each.ends_turn and each.conversation_id == receipt.conversation_id
            )
        await guild.wait_idle(timeout=10)
        assert heard == [receipt.conversation_id]
