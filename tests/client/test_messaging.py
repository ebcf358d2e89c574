"""The contract of sends, asks and topics. Every test runs on real Redis and on `memory://`."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    AskTimeout,
    BaseAgentProps,
    CursorExpired,
    Failure,
    Forwarded,
    Guild,
    InvalidMessage,
    InvalidValue,
    Overloaded,
    RawMessage,
    Refused,
    RemoteError,
    TopicId,
    UnknownAgent,
    event,
    message_handler,
    rpc,
)
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Deposit(BaseModel):
    amount: int


@dataclass
class Withdraw:
    amount: int


class Balance(BaseModel):
    total: int = 0


class AccountProps(BaseAgentProps):
    overdraft: int = 0


class Account(Agent):
    props: AccountProps
    state: Balance

    @event
    async def deposit(self, message: Deposit, ctx):
        self.state.total += message.amount
        await ctx.publish(TopicId("balances", self.id.key), self.state)

    @rpc
    async def withdraw(self, message: Withdraw, ctx) -> Balance:
        self.state.total -= message.amount
        if message.amount == 13:
            raise KeyError("unlucky")
        if self.state.total < -self.props.overdraft:
            raise Refused("not enough funds")
        return self.state


class Seen(BaseModel):
    items: list = []


class Recorder(Agent):
    state: Seen

    @event
    async def record(self, message: RawMessage, ctx):
        facts = {"sender": ctx.sender, "topic": ctx.topic, "re": ctx.in_reply_to}
        self.state.items.append([message.type, message.payload, {k: str(v) for k, v in facts.items() if v}])


class Do(BaseModel):
    call: str
    to: str = ""
    amount: int = 1
    options: dict = {}


class Caller(Agent):
    @message_handler
    async def do(self, message: Do, ctx) -> str | Forwarded:
        if message.call == "emit":
            return await ctx.emit(Deposit(amount=message.amount))
        payload = Deposit(amount=message.amount) if message.call == "publish" else Withdraw(message.amount)
        return await getattr(ctx, message.call)(message.to, payload, **message.options)


async def seen(guild, instance):
    await guild.wait_idle()
    return (await guild.state(instance) or {"items": []})["items"]


async def test_state_is_kept_per_key_and_answers_are_typed(url):
    spec = spec_of(account=(Account, {"properties": {"overdraft": 5}}))
    async with Guild.run(spec, url) as guild:
        await guild.send("account/alice", Deposit(amount=10))
        await guild.send(AgentId("account", "bob"), Deposit(amount=1))
        assert await guild.ask("account/alice", Withdraw(15), expect=Balance) == Balance(total=-5)
        assert await guild.ask("account/bob", Withdraw(1)) == {"total": 0}
        assert await guild.state("account/alice") == {"total": -5}
        assert await guild.state("account/carol") is None


async def test_an_asker_can_tell_refusals_errors_and_wrong_messages_apart(url):
    async with Guild.run(spec_of(account=Account), url) as guild:
        await guild.send("account", Deposit(amount=20))
        with pytest.raises(Refused, match=r"^not enough funds$"):
            await guild.ask("account", Withdraw(21))
        with pytest.raises(RemoteError, match="unlucky") as failure:
            await guild.ask("account", Withdraw(13))
        assert failure.value.error_type == "KeyError"
        with pytest.raises(RemoteError, match="make it an @rpc"):
            await guild.ask("account", Deposit(amount=1))
        with pytest.raises(RemoteError, match="amount: Input should be a valid integer"):
            await guild.ask("account", RawMessage("Withdraw", {"amount": "much"}))
        with pytest.raises(InvalidMessage, match="is a Balance, but Deposit"):
            await guild.ask("account", Withdraw(0), expect=Deposit)
        assert await guild.state("account") == {"total": 20}
        assert await guild.dead_letters() == []


async def test_messages_wait_in_order_for_a_worker_that_has_never_run(url):
    spec = spec_of(log=Recorder)
    async with Guild.connect(spec, url) as client:
        await asyncio.gather(*(client.send("log", Deposit(amount=n)) for n in range(100)))
        with pytest.raises(AskTimeout, match="busy after 0.05 s, at log"):  # noqa: RUF043
            await client.wait_idle(0.05)
        async with Guild.run(spec, url):
            assert [payload["amount"] for _, payload, _ in await seen(client, "log")] == list(range(100))


async def test_a_request_never_starts_after_its_timeout(url):
    spec = spec_of(account=(Account, {"properties": {"overdraft": 5}}))
    async with Guild.connect(spec, url) as client:
        with pytest.raises(AskTimeout, match="account/default to answer Withdraw"):
            await client.ask("account", Withdraw(1), timeout=0.001)
        await client.send("account/other", Deposit(amount=1), delay=0.05)
        async with Guild.run(spec, url):
            await eventually(lambda: client.state("account/other"))
            await client.wait_idle()
            assert await client.state("account") is None


async def test_an_unknown_agent_fails_its_own_send_alone(url):
    async with Guild.run(spec_of(account=Account), url) as guild:
        sends = [guild.send(to, Deposit(amount=1)) for to in ("account", "acount", "account")]
        first, wrong, last = await asyncio.gather(*sends, return_exceptions=True)
        assert isinstance(wrong, UnknownAgent)
        assert "Did you mean 'account'?" in str(wrong)
        assert first.conversation_id != last.conversation_id
        await guild.wait_idle()
        assert await guild.state("account") == {"total": 2}


async def test_an_idempotency_key_makes_a_repeat_harmless(url):
    async with Guild.run(spec_of(account=Account), url) as guild:
        receipts = [await guild.send("account", Deposit(amount=9), idempotency_key="in") for _ in range(2)]
        together = [guild.ask("account", Withdraw(2), idempotency_key="out") for _ in range(2)]
        assert await asyncio.gather(*together) == [{"total": 7}] * 2
        async with Guild.connect("test", url) as other:
            assert await other.ask("account", Withdraw(2), idempotency_key="out") == {"total": 7}
        assert receipts[0] == receipts[1]
        assert await guild.state("account") == {"total": 7}


@pytest.mark.one_shard
async def test_a_full_inbox_refuses_only_what_does_not_fit(url):
    spec = spec_of(log=Recorder, account=Account, settings={"max_backlog": 10})
    async with Guild.connect(spec, url) as guild:
        sends = [guild.send(f"log/{n}", Deposit(amount=n)) for n in range(12)]
        *results, other = await asyncio.gather(
            *sends, guild.send("account", Deposit(amount=1)), return_exceptions=True
        )
        assert [isinstance(result, Overloaded) for result in results] == [False] * 10 + [True] * 2
        assert "max_backlog" in str(results[-1])
        assert other.message_id


async def test_topics_reach_each_subscriber_once_by_source_or_by_a_fixed_key(url):
    spec = spec_of(
        account=(Account, {"topics": ["balances", "payroll"]}),
        each=(Recorder, {"topics": ["balances", "bal*"]}),
        audit=(Recorder, {"topics": [{"topic": "*", "key": "all"}]}),
        deaf=(Caller, {"topics": ["balances"]}),
    )
    async with Guild.run(spec, url) as guild:
        await guild.publish("payroll/alice", Deposit(amount=3))
        facts = {"sender": "account/alice", "topic": "balances/alice"}
        assert await seen(guild, "each/alice") == [["Balance", {"total": 3}, facts]]
        assert [name for name, _, _ in await seen(guild, "audit/all")] == ["Deposit", "Balance"]
        assert await guild.dead_letters() == []


async def test_a_publisher_does_not_hear_itself(url):
    class Echo(Recorder):
        @event
        async def shout(self, message: Withdraw, ctx):
            await ctx.publish("news", Deposit(amount=1))

    async with Guild.run(
        spec_of(a=(Echo, {"topics": ["news"]}), b=(Echo, {"topics": ["news"]})), url
    ) as guild:
        await guild.send("a", Withdraw(1))
        assert (len(await seen(guild, "a")), len(await seen(guild, "b"))) == (0, 1)


async def test_listen_starts_now_or_at_a_cursor_and_says_when_that_is_too_old(url):
    async with Guild.run(spec_of(account=Account, settings={"topic_log_length": 3}), url) as guild:
        await guild.publish("balances", Balance(total=-1))
        live, bobs = guild.listen("balances"), guild.listen("balances/bob")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(live), 0.01)
        await guild.send("account/alice", Deposit(amount=1))
        first = await anext(live)
        assert (first.type, first.payload, first.sender) == (
            "Balance",
            {"total": 1},
            AgentId("account", "alice"),
        )
        await guild.send("account/bob", Deposit(amount=2))
        assert (await anext(bobs)).payload == {"total": 2}
        assert (await anext(guild.listen("balances", after=first.cursor))).payload == {"total": 2}
        assert (await anext(guild.listen("balances", after="0"))).payload == {"total": -1}
        for total in range(4):
            await guild.publish("balances", Balance(total=total))
        for late in (live, guild.listen("balances", after=first.cursor)):
            with pytest.raises(CursorExpired):
                await anext(late)
        with pytest.raises(InvalidValue, match="not a cursor"):
            guild.listen("balances", after="yesterday")


async def test_emit_takes_the_first_matching_route(url):
    routes = [
        {"from": "caller", "when": "amount > 100", "to": "log/large"},
        {"from": "caller", "when": "amount > 0", "topic": "small"},
    ]
    async with Guild.run(
        spec_of(caller=Caller, log=(Recorder, {"topics": "small"}), routes=routes), url
    ) as guild:
        for amount in (500, 5):
            await guild.ask("caller", Do(call="emit", amount=amount))
        with pytest.raises(RemoteError, match="No route takes this Deposit"):
            await guild.ask("caller", Do(call="emit", amount=0))
        assert [(await seen(guild, key))[0][1]["amount"] for key in ("log/large", "log")] == [500, 5]


async def test_the_answer_to_a_forwarded_request_goes_to_the_asker(url):
    async with Guild.run(spec_of(caller=Caller, account=Account), url) as guild:
        assert await guild.ask("caller", Do(call="forward", to="account", amount=-4)) == {"total": 4}
        with pytest.raises(Refused):
            await guild.ask("caller", Do(call="forward", to="account", amount=5))


async def test_reply_to_gets_the_answer_the_failure_or_the_timeout(url):
    spec = spec_of(caller=Caller, account=Account, absent=Account, log=Recorder)
    async with Guild.run(spec, url, agents=["caller", "account", "log"]) as guild:

        async def outcome(to, amount, timeout):
            options = {"reply_to": f"log/{to}{amount}", "timeout": timeout}
            request_id = await guild.ask("caller", Do(call="send", to=to, amount=amount, options=options))
            ((name, payload, facts),) = (await eventually(lambda: guild.state(options["reply_to"])))["items"]
            assert facts["re"] == request_id
            return payload if name == "Balance" else Failure(**payload).kind

        assert await outcome("account", -1, 30) == {"total": 1}
        assert await outcome("account", 2, 30) == "refused"
        assert await outcome("account", 13, None) == "error"
        assert await outcome("absent", 1, 0.05) == "timeout"


async def test_delayed_sends_arrive_later_and_in_order(url):
    async with Guild.run(spec_of(log=Recorder), url) as guild:
        await guild.send("log", Deposit(amount=-1), delay=3600)
        await asyncio.gather(*(guild.send("log", Deposit(amount=n), delay=0.05) for n in range(20)))

        async def amounts():
            assert [payload["amount"] for _, payload, _ in await seen(guild, "log")] == list(range(20))
            return True

        await eventually(amounts)


@pytest.mark.one_shard
async def test_two_guilds_whose_ids_share_a_prefix_never_meet(redis_url, redis_server):
    specs = [
        spec_of(id=name, account=Account, log=(Recorder, {"topics": "*"})) for name in ("shop", "shop.eu")
    ]
    async with Guild.run(specs[0], redis_url) as one, Guild.run(specs[1], redis_url) as other:
        await one.send("account", Deposit(amount=1))
        await other.send("account", Deposit(amount=2))
        assert [[item[1] for item in await seen(guild, "log")] for guild in (one, other)] == [
            [{"total": 1}],
            [{"total": 2}],
        ]
    assert {key.partition("}:")[0] for key in redis_server.call("KEYS", "*")} == {
        "guild:{shop",
        "guild:{shop.eu",
    }
