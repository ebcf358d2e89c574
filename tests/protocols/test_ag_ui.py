"""The AG-UI door, through `@ag-ui/client` on Node, which also checks that each stream is well formed."""

import asyncio
import json
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from guild import GatewaySpec, Guild, LLMAgent, UserProxyAgent, tool
from tests.builtin.scripted_model import ScriptedModel, calls, says
from tests.protocols.desk import TRIP, Desk
from tests.support.gateways import PATIENCE, bearer, serving
from tests.support.guilds import spec_of
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def node():
    installed = sorted(ROOT.glob(".tools/ag-ui-*/node_modules"))
    assert installed, "The AG-UI client is missing. `make test` installs it."
    command = ["node", Path(__file__).with_name("ag_ui_client.mjs"), installed[-1]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


class Client:
    def __init__(self, node, gateways):
        self._node, self._gateways, self._fresh = node, gateways, True
        self.events = []

    def start(self, say=None, user="alice", **parameters):
        run = {"url": f"{self._gateways.url}/agui", "headers": bearer(user), "fresh": self._fresh, "say": say}
        print(json.dumps(run | parameters), file=self._node.stdin, flush=True)
        self._fresh, self.events = False, []

    async def until(self, kind):
        while not self.events or self.events[-1]["type"] not in (kind, "END"):
            line = await asyncio.wait_for(asyncio.to_thread(self._node.stdout.readline), PATIENCE)
            self.events.append(json.loads(line))
        assert self.events[-1]["type"] == kind, self.events
        return self.events[-1]

    async def run(self, say=None, **parameters):
        self.start(say, **parameters)
        return await self.until("END")

    @property
    def deltas(self):
        return [event["delta"] for event in self.events if event["type"] == "TEXT_MESSAGE_CONTENT"]


@pytest.fixture
def client(node, gateways):
    return Client(node, gateways)


def answering(end, payload):
    return [
        {"interruptId": each["id"], "status": "resolved", "payload": payload} for each in end["interrupts"]
    ]


def said(end):
    return [message["content"] for message in end["messages"] if message["role"] == "assistant"]


async def test_a_run_streams_and_is_interrupted_across_three_gateways(guild, gateways, client):
    client.start("trip gate")
    await client.until("TEXT_MESSAGE_CONTENT")
    await gateways.replace()
    await client.until("END")
    assert client.deltas == TRIP[:1] and client.events[-2]["code"] == "disconnected"

    Desk.gates["gate"].set()
    end = await client.run()
    assert client.deltas == TRIP[1:2]
    [interrupt] = end["interrupts"]
    assert (interrupt["reason"], interrupt["message"]) == ("confirmation", "Book it?")
    assert interrupt["responseSchema"] == {"type": "boolean"}

    await gateways.replace()
    end = await client.run(resume=answering(end, True))
    assert (end["error"], end["interrupts"], said(end)) == (None, [], TRIP)
    assert client.events[-2]["result"]["content"] == "".join(TRIP)
    assert [each.text for each in await guild.user("alice").thread("t").history()] == [
        "trip gate",
        "".join(TRIP),
    ]


class Clerk(LLMAgent):
    @tool(approval="user")
    async def refund(self, amount: int) -> str:
        """Give money back."""
        return "Refunded"


async def test_a_models_tool_is_a_tool_call_and_its_approval_outlives_a_worker(node, redis_url):
    async with ScriptedModel() as model, AsyncExitStack() as stack:
        model.will(calls(("refund", {"amount": 5}), saying="One moment."), says("It is ", "back."))
        properties = {"model": "m", "base_url": model.url, "show_tool_results": True}
        spec = spec_of(
            proxy=(UserProxyAgent, {"properties": {"default_target": "clerk"}}),
            clerk=(Clerk, {"properties": properties}),
        ).model_copy(update={"gateway": GatewaySpec(ag_ui=True)})
        client = Client(node, await stack.enter_async_context(serving(spec, redis_url)))
        async with Guild.run(spec, redis_url):
            end = await client.run("Refund me")
        [call], [interrupt] = end["messages"][-1]["toolCalls"], end["interrupts"]
        assert call["function"] == {"name": "refund", "arguments": '{"amount": 5}'}
        assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", call["id"])
        async with Guild.run(spec, redis_url):
            end = await client.run(resume=answering(end, True))
    assert [(each["role"], each.get("content")) for each in end["messages"]] == [
        ("user", "Refund me"),
        ("assistant", "One moment."),
        ("assistant", None),
        ("tool", "Refunded"),
        ("assistant", "\n\nIt is back."),
    ]


async def test_the_answer_replaces_other_text_that_was_streamed(client):
    await client.run("hello")
    end = await client.run("draft")
    assert client.deltas == ["Thinking…", "Done."]
    assert [each["content"] for each in end["messages"]] == ["hello", "hello", "draft", "Done."]
    assert said(await client.run("hi", forwardedProps={"target": "sales"}))[-1] == "This is sales."


async def test_an_interrupt_stays_until_it_gets_a_fitting_answer_or_is_cancelled(guild, client):
    end = await client.run("book")
    assert "does not fit" in (await client.run(resume=answering(end, "Ann")))["error"]
    assert "no such interrupt" in (await client.run(user="bob", resume=answering(end, {})))["error"]
    await client.run(resume=[{"interruptId": end["interrupts"][0]["id"], "status": "cancelled"}])
    assert client.events[-2]["outcome"] == {"type": "cancelled"}
    assert await guild.user("alice").thread("t").turns() == []


async def test_a_client_that_has_lost_its_interrupt_gets_it_again(node, gateways, client):
    interrupts = (await client.run("book"))["interrupts"]
    assert interrupts[0]["id"] in (await Client(node, gateways).run("something else"))["error"]
    assert (await Client(node, gateways).run())["interrupts"] == interrupts


async def test_a_turn_that_ends_in_an_alert_is_an_error(client):
    await client.run("refuse Closed today")
    assert client.events[-2]["code"] == "refused" and "Closed today" in client.events[-2]["message"]
    await client.run("fail")
    assert client.events[-2]["code"] == "failed" and "hunter2" not in json.dumps(client.events)


async def test_files_come_as_bytes_and_no_address_is_taken(gateways, client):
    await client.run(
        [{"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}}]
    )
    assert client.events[-2]["result"]["content"][0]["url"] == "data:image/png;base64,AAAA"
    end = await client.run([{"type": "image", "source": {"type": "url", "value": f"{gateways.url}/a.png"}}])
    assert "No file is fetched" in end["error"]
