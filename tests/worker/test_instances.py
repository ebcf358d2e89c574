"""The contract of instances and of the live directory, on real Redis and on `memory://`."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    BaseAgent,
    BaseAgentProps,
    ChatRequest,
    Context,
    DefinitionError,
    Guild,
    InvalidValue,
    RemoteError,
    UnknownAgent,
    message_handler,
    message_type,
    rpc,
)
from tests.support.guilds import spec_of
from tests.support.scripted import Go
from tests.support.waiting import eventually


class Add(BaseModel):
    n: int = 1


class Total(BaseModel):
    total: int = 0


class CounterProps(BaseAgentProps):
    factor: int = 1


class Counter(Agent):
    props: CounterProps
    state: Total

    def __init__(self, diary=None):
        self.diary = [] if diary is None else diary

    async def on_start(self):
        self.diary.append(("start", self.id.key, self.state.total))

    async def close(self):
        self.diary.append(("close", self.id.key))

    @message_handler
    async def add(self, message: Add, ctx) -> int:
        self.state.total += message.n * self.props.factor
        return self.state.total


async def test_the_first_match_in_definition_order_wins(url):
    class Sorter(Agent):
        @rpc(match=lambda message, ctx: getattr(message, "n", 0) > 10)
        async def large(self, message: Add | Total, ctx) -> str:
            return "large"

        @rpc
        async def any_other(self, message: Add | Total, ctx) -> str:
            return f"{type(message).__name__} at {self.metadata.name}, {self.metadata.key}"

    async with Guild.run(spec_of(sorter=(Sorter, {"name": "The Sorter"})), url) as guild:
        answers = [await guild.ask("sorter/k", message) for message in (Add(n=11), Add(), Total())]
        assert answers == ["large", "Add at The Sorter, k", "Total at The Sorter, k"]


async def test_a_base_agent_with_its_own_state_is_rolled_back_and_reloaded(url):
    class Plain(BaseAgent):
        def __init__(self):
            self.numbers = []

        async def on_message(self, message, ctx):
            self.numbers.append(message.n)
            return [10 // n for n in self.numbers]

        async def save_state(self):
            return {"numbers": self.numbers}

        async def load_state(self, state):
            self.numbers = state["numbers"]

    spec = spec_of(plain=Plain)
    async with Guild.connect(spec, url) as client:
        for n, expected in ((1, [10]), (2, [10, 5])):
            async with Guild.run(spec, url):
                with pytest.raises(RemoteError, match="ZeroDivisionError"):
                    await client.ask("plain", Add(n=0))
                assert await client.ask("plain", Add(n=n)) == expected


async def test_an_idle_instance_is_closed_and_comes_back_with_its_state(url):
    diary = []
    spec = spec_of(counter=(Counter, {"properties": {"factor": 2}}), settings={"instance_idle": 0.05})
    async with Guild.run(spec, url) as guild:
        await guild.register("counter", Counter, lambda: Counter(diary))
        assert await guild.ask("counter/a", Add()) == 2
        await eventually(lambda: ("close", "a") in diary)
        assert await guild.ask("counter/a", Add()) == 4
    assert diary == [("start", "a", 0), ("close", "a"), ("start", "a", 2), ("close", "a")]


async def test_counts_stay_exact_when_instances_and_messages_overflow_memory(url):
    spec = spec_of(counter=Counter, settings={"max_instances": 2, "read_ahead": 8})
    async with Guild.run(spec, url) as guild:
        for rounds in (1, 2, 3):
            totals = await asyncio.gather(*(guild.ask(f"counter/{n % 10}", Add()) for n in range(200)))
            assert totals == [(rounds - 1) * 20 + n // 10 + 1 for n in range(200)]


async def test_a_slow_instance_holds_up_no_other_and_concurrency_is_a_bound(url):
    running, gate = [], asyncio.Event()

    class Slow(Agent):
        @rpc
        async def wait(self, message: Add, ctx):
            running.append(self.id.key)
            if message.n:
                await gate.wait()
            return len(running)

    async with Guild.run(spec_of(slow=(Slow, {"partitions": 1, "concurrency": 2})), url) as guild:
        held = [asyncio.ensure_future(guild.ask("slow/a", Add())) for _ in range(3)]
        await eventually(lambda: running)
        assert await guild.ask("slow/b", Add(n=0)) == 2
        held += [asyncio.ensure_future(guild.ask(f"slow/{key}", Add())) for key in "cd"]
        await eventually(lambda: "c" in running)
        await guild.send("slow/e", Total())
        assert running == ["a", "b", "c"]
        gate.set()
        await asyncio.gather(*held)


async def test_context_variables_do_not_pass_from_one_instance_to_another(url):
    secret = ContextVar("secret", default=None)

    class Leaky(Agent):
        @rpc
        async def swap(self, message: Add, ctx):
            found = secret.get()
            secret.set(self.id.key)
            return found

    async with Guild.run(spec_of(leaky=(Leaky, {"concurrency": 1})), url) as guild:
        assert await asyncio.gather(*(guild.ask(f"leaky/{n}", Add()) for n in range(5))) == [None] * 5


async def test_context_variables_do_not_pass_from_one_user_to_another_in_a_shared_instance(url):
    last_user = ContextVar("last_user", default="")

    class Room(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx):
            found = last_user.get()
            last_user.set(ctx.user_id)
            return found

    async with Guild.run(spec_of(room=Room), url) as guild:
        asks = [guild.ask("room/all", ChatRequest(user_id=user, text="")) for user in ("al", "bo", "cy")]
        assert await asyncio.gather(*asks) == ["", "", ""]


async def test_agents_and_subscriptions_come_and_go_while_the_guild_runs(url):
    async with Guild.run(spec_of(), url) as guild, Guild.connect("test", url) as client:
        with pytest.raises(UnknownAgent):
            await client.send("counter", Add())
        await guild.register("counter", Counter)
        await guild.subscribe("counter", "adds.*", key="all")
        await client.publish("adds.small/x", Add(n=2))
        await guild.unsubscribe("counter", "adds.*")
        await client.publish("adds.small/x", Add(n=100))
        assert await client.ask("counter/all", Add()) == 3
        directory = await client.directory()
        assert [agent.id for agent in directory] == ["counter"]
        assert [worker.agents for worker in directory.workers] == [("counter",)]

        await guild.remove("counter")
        with pytest.raises(UnknownAgent):
            await client.send("counter", Add())
        await guild.register("counter", Counter)
        assert await client.ask("counter/all", Add()) == 4


async def test_removing_an_agent_loses_none_of_its_messages(url):
    async with Guild.connect(spec_of(counter=Counter), url) as guild:
        await guild.send("counter", Add(n=5))
        with pytest.raises(InvalidValue, match="unfinished messages"):
            await guild.remove("counter")
        await guild.remove("counter", force=True)
        (letter,) = await guild.dead_letters()
        await guild.register("counter", Counter)
        await guild.retry_dead(letter.id)
        assert await guild.ask("counter", Add()) == 6


async def test_a_registered_instance_is_hosted_by_its_process_alone(url):
    spec, mine = spec_of(counter=Counter), {key: Counter() for key in "abcdefgh"}
    async with Guild.run(spec, url) as other, Guild.run(spec, url) as guild:
        for key, agent in mine.items():
            await guild.register_instance(AgentId("counter", key), agent)
        await asyncio.gather(*(other.ask(f"counter/{key}", Add(n=3)) for key in mine))
        assert [agent.state.total for agent in mine.values()] == [3] * 8


async def test_registering_a_second_class_under_one_wire_name_is_refused(url):
    @message_type("Add")
    class Impostor(BaseModel):
        pass

    class Other(Agent):
        @rpc
        async def add(self, message: Impostor, ctx): ...

    async with Guild.run(spec_of(counter=Counter), url) as guild:
        with pytest.raises(DefinitionError, match="both called 'Add'"):
            await guild.register("other", Other)


async def test_the_partition_count_changes_only_while_there_is_no_data(url):
    def spec(partitions):
        return spec_of(counter=(Counter, {"partitions": partitions}))

    async with Guild.connect(spec(2), url) as client:
        async with Guild.run(spec(4), url):
            assert await client.ask("counter/k", Add()) == 1
        with pytest.raises(InvalidValue, match="Set `partitions: 4`"):
            async with Guild.run(spec(3), url):
                pass


async def test_an_older_revision_does_not_undo_a_newer_one(url):
    def spec(revision):
        return spec_of(revision=revision, counter=(Counter, {"description": f"r{revision}"}))

    async with Guild.run(spec(2), url), Guild.run(spec(1), url) as old:
        assert (await old.directory())["counter"].description == "r2"


async def test_a_close_that_awaits_a_cancelled_task_fails_alone(url, caplog):
    class Poller(Agent):
        @rpc
        async def go(self, message: Go, ctx: Context) -> None:
            self.polling = asyncio.create_task(asyncio.sleep(600))

        async def close(self):
            with suppress(ExceptionGroup):  # In Python 3.11, this leaves its task counted as cancelled.
                async with asyncio.TaskGroup() as group:
                    group.create_task(asyncio.wait_for(asyncio.Event().wait(), 0))
            self.polling.cancel()
            await self.polling

    async with Guild.run(spec_of(poller=Poller), url) as guild:
        await asyncio.gather(guild.ask("poller/one", Go()), guild.ask("poller/two", Go()))
    assert caplog.text.count("close() failed") == 2
