"""The MCP door, through the SDK's client, in the current protocol version and the one before."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from guild import Agent, DefinitionError, Guild, rpc
from guild.gateway.doors.mcp_tools import find_tools
from tests.protocols.desk import TRIP, Desk, Order
from tests.support.gateways import PATIENCE, bearer
from tests.support.guilds import spec_of
from tests.support.waiting import eventually

CURRENT, EARLIER = "2026-07-28", "2025-11-25"


@pytest.fixture(params=[CURRENT, EARLIER])
def version(request):
    return request.param


@pytest.fixture
def connect(gateways, version):
    @asynccontextmanager
    async def connect(answer=None, user="alice"):
        hooks, mode = {"request": [gateways.route]}, "legacy" if version == EARLIER else "auto"
        async with httpx2.AsyncClient(
            headers=bearer(user), event_hooks=hooks, timeout=PATIENCE, trust_env=False
        ) as http:
            transport = streamable_http_client(f"{gateways.url}/mcp", http_client=http)
            async with Client(transport, mode=mode, elicitation_callback=answer) as client:
                assert client.protocol_version == version
                yield client

    return connect


class Person:
    """Gives these answers in turn. A dict fills the form in, and a word is an action."""

    def __init__(self, *answers):
        self._answers, self.asked = list(answers), []

    async def __call__(self, _, params):
        self.asked.append(params)
        if isinstance(answer := self._answers.pop(0), str):
            return types.ElicitResult(action=answer)
        return types.ElicitResult(action="accept", content=answer)


async def work(client, text, **options):
    return await client.call_tool("desk_work", {"text": text}, **options)


async def test_the_listed_handlers_are_tools_in_the_users_name(guild, connect):
    async with connect() as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["desk_work", "desk_peek", "desk_chat"]
        assert tools["desk_work"].description == "Do a piece of work."
        assert list(tools["desk_work"].input_schema["properties"]) == ["text"]
        assert tools["desk_peek"].annotations.read_only_hint
        result = await client.call_tool("desk_work", {"text": "hi", "user_id": "bob"})
        assert (
            result.structured_content
            == json.loads(result.content[0].text)
            == {"text": "hi", "user_id": "alice"}
        )
        assert (await client.call_tool("desk_chat", {"text": "chat"})).content[0].text == "chat"
        assert (await client.call_tool("desk_peek")).structured_content == {"texts": ["hi", "chat"]}
        with pytest.raises(MCPError, match="no tool 'desk_secret'"):
            await client.call_tool("desk_secret")
    async with connect(user="bob") as client:
        assert (await client.call_tool("desk_peek")).structured_content == {"texts": []}


@pytest.mark.parametrize(("version", "killed"), [(CURRENT, False), (EARLIER, False), (EARLIER, True)])
async def test_a_call_streams_and_asks_across_three_gateways(guild, gateways, connect, killed):
    progress = []

    async def report(number, _, message):
        progress.append((number, message))

    async def answer(_, params):
        assert params.message == "Book it?"
        await gateways.replace()
        return types.ElicitResult(action="accept", content={"answer": True})

    if killed:
        await gateways.start_process()
    async with connect(answer) as client:
        call = asyncio.create_task(work(client, "trip gate", progress_callback=report))
        await eventually(lambda: progress, PATIENCE)
        await gateways.replace()
        Desk.gates["gate"].set()
        assert (await call).content[0].text == "".join(TRIP)
    assert progress == list(enumerate(TRIP, 1))
    assert await guild.state("desk/alice") == {"texts": ["trip gate"]}
    assert not (await guild.user("alice").transcript()).drafts


async def test_errors_are_results_that_keep_an_exceptions_text_back(connect):
    async with connect() as client:
        refused, failed = await work(client, "refuse Closed today"), await work(client, "fail")
        misfit = await client.call_tool("desk_work", {"text": 5})
    assert refused.is_error and refused.content[0].text == "Closed today"
    assert failed.is_error and failed.content[0].text.startswith("The tool failed. (reference ")
    assert misfit.is_error and "text" in misfit.content[0].text


async def test_questions_are_forms_and_come_again_until_the_answer_fits(connect):
    booking = {"name": "Ann", "seats": 2, "room": "garden"}
    person = Person(
        booking | {"room": "roof"}, booking, {"answer": '{"tea": 2}'}, {"answer": "a"}, {"answer": "b"}
    )
    async with connect(person) as client:
        assert booking.items() <= (await work(client, "book")).structured_content.items()
        assert (await work(client, "count")).content[0].text == "{'tea': 2}"
        assert sorted((await work(client, "both")).content[0].text) == sorted("['a', 'b']")
    fields = person.asked[0].requested_schema["properties"]
    assert fields["note"] == {"type": "string", "title": "Note"} and fields["room"]["enum"] == [
        "inside",
        "garden",
    ]
    assert "'roof' is not one of" in person.asked[1].message
    assert len(person.asked) == 5


async def test_to_decline_is_a_no_or_else_a_cancel(guild, connect):
    async with connect(Person("decline", "decline", "cancel")) as client:
        assert (await work(client, "trip")).content[0].text.endswith("Booked: False")
        for text in ("book", "trip"):
            assert (await work(client, text)).content[0].text == "The call was cancelled."
    assert await guild.user("alice").questions() == []


async def test_a_question_cancels_the_call_of_a_client_without_forms(connect):
    async with connect() as client:
        with pytest.raises(MCPError, match="form elicitation"):
            await work(client, "book")
        assert not (await work(client, "next")).is_error


async def test_a_cancel_stops_the_handler(connect):
    async with connect() as client:
        call = asyncio.create_task(work(client, "trip gate"))
        await eventually(lambda: "gate" in Desk.gates, PATIENCE)
        call.cancel()
        await eventually(lambda: Desk.stopped == ["gate"], PATIENCE)


@pytest.mark.parametrize("version", [CURRENT])
async def test_a_slow_tool_is_cancelled(gateways, connect):
    await gateways.replace(tool_timeout=0.2)
    async with connect() as client:
        assert "did not answer in time" in (await work(client, "trip gate")).content[0].text
    await gateways.replace()
    async with connect() as client:
        assert not (await work(client, "next")).is_error


@pytest.mark.parametrize("version", [CURRENT])
async def test_a_state_is_of_no_use_to_another_user(guild, connect):
    async with connect(Person()) as alice, connect(Person(), "bob") as bob:
        asked = await alice.session.call_tool("desk_work", {"text": "trip"}, allow_input_required=True)
        yes = dict.fromkeys(
            asked.input_requests, types.ElicitResult(action="accept", content={"answer": True})
        )
        for client, state in ((bob, asked.request_state), (alice, asked.request_state + "x")):
            with pytest.raises(MCPError, match="not a requestState of yours"):
                await client.session.call_tool("desk_work", {}, request_state=state, input_responses=yes)
    assert len(await guild.user("alice").questions()) == 1


@pytest.mark.parametrize("version", [EARLIER])
async def test_an_approver_cannot_cancel_the_call_that_asks_them(guild, gateways, connect):
    async with connect(Person()) as client:
        call = asyncio.create_task(work(client, "approve bob"))
        [question] = await eventually(guild.user("bob").questions, PATIENCE)
        cancel = {"jsonrpc": "2.0", "id": f"label {question.id}", "result": {"action": "cancel"}}
        assert (await gateways.site.call("bob", "POST", "/mcp", cancel)).status_code == 202
        await guild.user("bob").answer(question.id, True)
        assert (await call).content[0].text == "Approved: True"


class Twins(Agent):
    @rpc(match=lambda message, ctx: message.text == "read")
    async def read(self, message: Order, ctx): ...

    @rpc
    async def erase(self, message: Order, ctx): ...


async def test_arguments_cannot_reach_a_handler_that_is_not_listed():
    async with Guild.run(spec_of(files=Twins), "memory://") as guild:
        directory = await guild.directory()
    with pytest.raises(DefinitionError, match=r"would open files\.erase too"):
        find_tools(["files.read"], directory)
    assert list(find_tools(["files/a.read", "files/a.erase"], directory)) == ["files_a_read", "files_a_erase"]
