"""`A2AAgent`, against the SDK's own server and against a guild's A2A door."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import Part
from starlette.applications import Starlette
from starlette.responses import Response

from guild import (
    A2AAgent,
    ChatRequest,
    FilePart,
    Guild,
    Refused,
    RemoteError,
    SpecError,
    TextPart,
    UserChatRequest,
    UserProxyAgent,
)
from tests.protocols.desk import TRIP, Desk
from tests.support.gateways import PATIENCE, token_for
from tests.support.guilds import spec_of
from tests.support.ports import HOST
from tests.support.processes import GuildProcess
from tests.support.waiting import eventually

TOKEN = "a-token-for-the-remote-agent"


class Researcher(AgentExecutor):
    """Streams, waits at its gate, streams again, asks, and ends. A few words make it do something else."""

    def __init__(self):
        self.heard, self.cancelled, self.gate, self.second_gate = [], [], asyncio.Event(), asyncio.Event()
        self.second_gate.set()
        self.statuses = []
        """What to answer the next requests with, in place of serving them."""

    async def execute(self, context, queue):
        text = context.get_user_input()
        self.heard.append(text)
        if text == "context":
            return await queue.enqueue_event(
                new_text_message(context.context_id, context_id=context.context_id)
            )
        task = TaskUpdater(queue, context.task_id, context.context_id)
        if context.current_task:
            await task.start_work()
            await self.second_gate.wait()
            await task.add_artifact([Part(text=f"For {text}.")], "report", append=True, last_chunk=True)
            return await task.complete()
        await queue.enqueue_event(new_task_from_user_message(context.message))
        reason = task.new_agent_message([Part(text="Out of scope")])
        if text in ("reject", "failed"):
            return await getattr(task, text)(reason)
        if text == "echo":
            await task.add_artifact(list(context.message.parts))
            return await task.complete()
        await task.start_work()
        await task.add_artifact([Part(text="One. ")], "report")
        await self.gate.wait()
        await task.add_artifact([Part(text="Two. ")], "report", append=True)
        return await task.requires_input(task.new_agent_message([Part(text="Which year?")]))

    async def cancel(self, context, queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def sdk_server(binding="JSONRPC", version="1.0", streaming=True):
    researcher, listener = Researcher(), socket.create_server((HOST, 0))
    researcher.url = f"http://{HOST}:{listener.getsockname()[1]}"
    path = "/rpc" if binding == "JSONRPC" else ""
    # As in a container, the server does not know the port at which it is reached.
    interface = types.AgentInterface(
        url=f"http://{HOST}{path}", protocol_binding=binding, protocol_version=version
    )
    card = types.AgentCard(name="R", supported_interfaces=[interface], capabilities={"streaming": streaming})
    handler = DefaultRequestHandler(researcher, InMemoryTaskStore(), card)
    routes = (
        create_jsonrpc_routes(handler, path, enable_v0_3_compat=True) if path else create_rest_routes(handler)
    )
    served = Starlette(routes=[*create_agent_card_routes(card), *routes])

    async def app(scope, receive, send):
        if (b"authorization", f"Bearer {TOKEN}".encode()) not in scope["headers"]:
            researcher.statuses.append(401)
        answer = Response(status_code=researcher.statuses.pop()) if researcher.statuses else served
        await answer(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield researcher
    finally:
        await handler.aclose()
        server.should_exit = True
        await serving


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("RESEARCH_TOKEN", TOKEN)


def properties(url, **more):
    return {"url": url, "token_env": "RESEARCH_TOKEN", "poll_interval": 0.05, **more}


def spec(url, scope=None, **more):
    return spec_of(
        id="front",
        settings={"grace": 0.1, "lease": 2},
        proxy=(UserProxyAgent, {"properties": {"default_target": "research"}}),
        research=(A2AAgent, {"properties": properties(url, **more), "scope": scope}),
    )


async def shows(user, text):
    async def draft():
        assert list((await user.transcript()).drafts.values()) == [text]
        return True

    await eventually(draft, PATIENCE, interval=0.05)


async def question(user):
    return (await eventually(user.questions, PATIENCE, interval=0.05))[0]


@pytest.mark.parametrize(
    "server",
    [{}, {"streaming": False}, {"binding": "HTTP+JSON"}, {"version": "0.3"}],
    ids=["streaming", "polling", "rest", "version 0.3"],
)
async def test_it_streams_and_passes_a_question_on(redis_url, server):
    async with sdk_server(**server) as remote, Guild.run(spec(remote.url), redis_url) as guild:
        user = guild.user("alice")
        turn = asyncio.create_task(user.ask("research"))
        await shows(user, "One. ")
        remote.gate.set()
        asked = await question(user)
        await shows(user, "One. Two. ")
        await user.answer(asked.id, "1999")
        assert (asked.text, (await turn).text) == ("Which year?", "One. Two. For 1999.")
        assert remote.heard == ["research", "1999"] and not remote.cancelled


async def test_it_goes_on_with_the_same_task_after_each_restart(redis_url, tmp_path):
    async with sdk_server() as remote:
        front, file = spec(remote.url), tmp_path / "front.json"
        agents = [
            {
                "id": "proxy",
                "class_name": "guild.UserProxyAgent",
                "properties": {"default_target": "research"},
            },
            {"id": "research", "class_name": "guild.A2AAgent", "properties": properties(remote.url)},
        ]
        file.write_text(
            json.dumps({"id": "front", "shards": front.shards, "settings": {"lease": 2}, "agents": agents})
        )
        remote.second_gate.clear()
        async with Guild.connect(front, redis_url) as client:
            user = client.user("alice")
            with GuildProcess.worker(file, url=redis_url, ready=False) as worker:
                turn = asyncio.create_task(user.ask("research"))
                await worker.ready()
                await shows(user, "One. ")
            remote.gate.set()
            async with Guild.run(front, redis_url):
                asked = await question(user)
            await user.answer(asked.id, "1999")
            async with Guild.run(front, redis_url):
                await eventually(lambda: "1999" in remote.heard, PATIENCE)
            async with Guild.run(front, redis_url):
                remote.second_gate.set()
                assert (await turn).text == "One. Two. For 1999."
        assert remote.heard == ["research", "1999"] and not remote.cancelled


async def test_a_cancelled_turn_cancels_its_task(redis_url):
    async with sdk_server() as remote, Guild.run(spec(remote.url), redis_url) as guild:
        await (user := guild.user("alice")).send("research")
        await shows(user, "One. ")
        await user.cancel()
        await eventually(lambda: remote.cancelled, PATIENCE)


@pytest.mark.parametrize("scope", [None, "shared"])
async def test_each_thread_has_a_context_of_its_own(redis_url, scope):
    async with sdk_server() as remote, Guild.run(spec(remote.url, scope), redis_url) as guild:
        alice = guild.user("alice")
        chats = alice, alice, alice.thread("t"), guild.user("bob")
        first, again, *others = [(await chat.ask("context")).text for chat in chats]
        assert first == again and len({first, *others}) == 3


async def test_outcomes_files_and_a_server_that_is_away(redis_url, monkeypatch):
    async with sdk_server() as remote, Guild.run(spec(remote.url, attempts=3), redis_url) as guild:
        parts = [
            TextPart(text="echo"),
            FilePart(url="data:text/csv;base64,YSxi", name="a", media_type="text/csv"),
        ]
        assert (await guild.user("alice").ask(UserChatRequest(content=parts))).content == parts

        async def ask(text):
            return await guild.ask("research", ChatRequest(user_id="alice", text=text))

        with pytest.raises(Refused, match="Out of scope"):
            await ask("reject")
        with pytest.raises(RemoteError, match="failed: Out of scope"):
            await ask("failed")
        remote.statuses += [503, 429]
        assert (await ask("echo"))["content"] == "echo"
        monkeypatch.setenv("RESEARCH_TOKEN", "wrong")
        with pytest.raises(RemoteError, match=r"answered 401.*token_env"):
            await ask("echo")
        monkeypatch.delenv("RESEARCH_TOKEN")
        with pytest.raises(RemoteError, match="Set RESEARCH_TOKEN"):
            await ask("echo")


async def test_it_stands_for_another_guild_whose_gateway_is_replaced(redis_url, gateways, monkeypatch):
    monkeypatch.setenv("RESEARCH_TOKEN", token_for("front"))
    async with Guild.run(spec(gateways.url), redis_url) as guild:
        user = guild.user("alice")
        turn = asyncio.create_task(user.ask("trip gate"))
        await shows(user, TRIP[0])
        await gateways.restart()
        Desk.gates["gate"].set()
        asked = await question(user)
        assert asked.schema == {"type": "boolean"}
        await user.answer(asked.id, True)
        assert (await turn).text == "".join(TRIP)

        turn = asyncio.create_task(user.ask("count"))
        await user.answer((await question(user)).id, "two teas")
        asked = await question(user)
        assert "does not fit" in asked.text
        await user.answer(asked.id, '{"tea": 2}')
        assert (await turn).text == "{'tea': 2}"


@pytest.mark.parametrize("wrong", [{"url": "agents.example"}, {"token_env": "the-token-itself"}])
def test_wrong_properties_are_named(wrong):
    with pytest.raises(SpecError, match=next(iter(wrong))):
        spec(**{"url": f"http://{HOST}", **wrong})
