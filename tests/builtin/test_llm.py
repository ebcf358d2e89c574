import asyncio
import json
import logging
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    ChatRequest,
    Context,
    FilePart,
    Guild,
    GuildBuilder,
    ImagePart,
    LLMAgent,
    Refused,
    RemoteError,
    SpecError,
    TextPart,
    UserChatRequest,
    UserProxyAgent,
    rpc,
)
from tests.builtin.scripted_model import HANG, ScriptedModel, Status, calls, chunk, ending, says
from tests.support.guilds import spec_of
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
ASSISTANT = ROOT / "config/assistant.yaml"
KEY = "sk-test-0123456789"
PICTURE = ImagePart(url="data:image/png;base64,AAAA", alt="cat")
QUESTION = ChatRequest(user_id="alice", text="hi")


class Whose(BaseModel):
    user_id: str


class Break(BaseModel):
    pass


class Stall(BaseModel):
    pass


class Pay(BaseModel):
    amount: int


class Tree(BaseModel):
    branches: list["Tree"] = []


class Desk(Agent):
    @rpc
    async def whose(self, message: Whose | ChatRequest, ctx: Context) -> list[str]:
        return [self.id.key, ctx.user_id, message.user_id]

    @rpc
    async def fail(self, message: Break, ctx: Context) -> str:
        raise RuntimeError("the database's password is hunter2")

    @rpc
    async def stall(self, message: Stall, ctx: Context) -> None:
        await ctx.sleep(3600)

    @rpc(match=lambda message, ctx: message.amount < 10)
    async def pay_little(self, message: Pay, ctx: Context) -> str:
        return "little"

    @rpc
    async def pay_much(self, message: Pay, ctx: Context) -> str:
        return "much"

    @rpc
    async def count(self, message: Tree, ctx: Context) -> int:
        return len(message.branches)


@pytest.fixture
async def model(monkeypatch):
    async with ScriptedModel() as model:
        monkeypatch.setenv("LLM_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield model


def spec_with(model, **properties):
    return spec_of(
        proxy=(UserProxyAgent, {"properties": {"default_target": "llm"}}),
        llm=(LLMAgent, {"properties": {"model": "m", "base_url": model.url, "max_retries": 0, **properties}}),
        desk=Desk,
    )


@pytest.fixture
def running(model, redis_url):
    return lambda **properties: Guild.run(spec_with(model, **properties), redis_url)


async def screen_at_end(events):
    """The streamed text that a screen shows when the turn ends, and the event that ends it."""
    shown = ""
    async with asyncio.timeout(60):
        async for event in events:
            if event.ends_turn:
                return shown, event
            if event.kind in ("chunk", "reset"):
                shown = shown + event.text if event.kind == "chunk" else ""
    raise AssertionError("The events ended.")


async def test_it_streams_an_answer_from_the_prompt_and_the_history(model, running, caplog):
    caplog.set_level(logging.INFO, "guild")
    model.will(says("Hello"), says("You ", "said ", "hi"))
    async with running(system_prompt="Be kind.", options={"temperature": 0}) as guild:
        alice = guild.user("alice")
        await alice.ask("hi")
        events = alice.events()
        assert (await alice.ask("what did I say?")).text == "You said hi"
        assert [(await anext(events)).text for _ in range(4)] == ["what did I say?", "You ", "said ", "hi"]
    assert model.requests[1] == {
        "model": "m",
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "messages": [
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": "Hello"},
            {"role": "user", "content": "what did I say?"},
        ],
    }
    assert caplog.text.count("prompt_tokens=11 completion_tokens=7") == 2


async def test_attachments_reach_the_model_but_addresses_are_only_mentioned(model, running):
    model.will(says("ok"))
    parts = [
        PICTURE,
        FilePart(url="data:application/pdf;base64,AAAA", name="a.pdf"),
        FilePart(url="data:text/plain;base64,aGk=", name="a.txt"),
        ImagePart(url=f"{model.url}/cat.png"),
    ]
    async with running() as guild:
        await guild.user("alice").ask(UserChatRequest(content=parts))
    assert model.requests[0]["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": PICTURE.url}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": parts[1].url}},
        {"type": "text", "text": "[Attached file a.txt]\nhi"},
        {"type": "text", "text": f"[Attached image, which you cannot open: {model.url}/cat.png]"},
    ]


async def test_an_attachment_that_the_server_refuses_does_not_spoil_the_next_turn(model, running):
    model.will(Status(400, "no images"), says("ok"))
    async with running() as guild:
        with pytest.raises(RemoteError):
            await guild.user("alice").ask(UserChatRequest(content=[TextPart(text="look"), PICTURE]))
        await guild.user("alice").ask("hello?")
    assert model.requests[1]["messages"] == [
        {"role": "user", "content": "look\n\n[Attached image cat, which you cannot open]\n\nhello?"}
    ]


async def test_the_shipped_assistant_uses_the_support_desk(model, redis_url):
    model.will(
        calls(("orders_find_order", {"number": 1002}), ("billing_get_bill", ""), saying="One moment."),
        calls(("billing_request_refund", {"number": 1002})),
        says("It is ", "started."),
    )
    async with Guild.run(ASSISTANT, redis_url) as guild:
        events = guild.user("alice").events()
        await guild.user("alice").send("refund my espresso machine")
        shown, answer = await screen_at_end(events)
        (question,) = await eventually(guild.user("manager").questions)
    assert shown == answer.text == "One moment.\n\nIt is started."
    assert "alice for order 1002" in question.text
    order, bill, refund = model.tool_results()
    assert (json.loads(order)["item"], json.loads(bill)["charged"]) == ("espresso machine", 375)
    assert refund.startswith("I have started a refund of $250")
    offered = {tool["function"]["name"]: tool["function"] for tool in model.requests[0]["tools"]}
    assert offered["orders_find_order"]["description"].startswith("Look up one of the customer's orders")
    assert offered["orders_find_order"]["parameters"]["required"] == ["number"]


async def test_mistakes_and_refusals_go_back_to_the_model(model, redis_url):
    mistakes = {
        ("orders_find_order", '{"number": '): "Error: The arguments are not JSON",
        ("orders_find_order", "[1001]"): "Error: The arguments must be one JSON object",
        ("orders_find_order", '{"number": "mine"}'): "number: Input should be a valid integer",
        ("orders_find_order", '{"number": ' + "[" * 150 + "]" * 150 + "}"): "nested over 100 deep",
        ("orders_find_order", '{"number": 7}'): "Refused: You have no order 7.",
        ("orders_chat", "{}"): "There is no tool 'orders_chat'. There are: orders_list_orders",
    }
    model.will(calls(*mistakes), says("Sorry."))
    async with Guild.run(ASSISTANT, redis_url) as guild:
        assert (await guild.user("alice").ask("hi")).text == "Sorry."
        assert await guild.dead_letters() == []
    for result, expected in zip(model.tool_results(), mistakes.values(), strict=True):
        assert expected in result
    for call in model.requests[1]["messages"][2]["tool_calls"]:
        assert isinstance(json.loads(call["function"]["arguments"]), dict)


async def test_the_model_learns_of_a_failure_or_a_timeout_but_not_the_exception(model, running):
    model.will(calls(("desk_fail", {}), ("desk_stall", {})), says("Sorry."))
    async with running(tools=["desk.fail", "desk.stall"], tool_timeout=2) as guild:
        await guild.user("alice").ask("hi")
    failed, stalled = model.tool_results()
    assert failed == "Error: The tool failed."
    assert "did not answer in time" in stalled


async def test_the_model_cannot_choose_the_user(model, running):
    as_bob = {"user_id": "bob", "text": "hi", "key": "bob"}
    names = ["desk_whose_Whose", "desk_whose_ChatRequest", "desk/bob_whose_Whose"]
    model.will(calls(*((name, as_bob) for name in names)), says("ok"))
    async with running(tools=["desk.whose"]) as guild:
        await guild.user("alice").ask("hi")
    *results, unknown = model.tool_results()
    assert [json.loads(result) for result in results] == [["alice"] * 3] * 2
    assert "There is no tool" in unknown
    assert "user_id" not in json.dumps(model.requests[0]["tools"])


async def test_calls_without_an_index_and_a_recursive_schema(model, running):
    def whole(id, arguments):
        return chunk(tool_calls=[{"id": id, "function": {"name": "desk_all_count", "arguments": arguments}}])

    model.will([whole("a", "{}"), whole("b", '{"branches": [{}, {}]}'), *ending("stop")], says("ok"))
    async with running(tools=["desk/all.count"]) as guild:
        await guild.user("alice").ask("hi")
    assert model.tool_results() == ["0", "2"]
    assert model.requests[0]["tools"][0]["function"]["parameters"]["type"] == "object"


async def test_rounds_are_limited(model, running):
    model.will(*[calls(("desk_count", {}))] * 4)
    async with running(tools=["desk.count"], max_rounds=3) as guild:
        with pytest.raises(Refused, match="too many steps"):
            await guild.user("alice").ask("hi")
    assert [request.get("tool_choice") for request in model.requests] == [None, None, "none"]


async def test_a_cancel_closes_the_request(model, running):
    model.will([chunk(content="Once"), HANG], says("Next"))
    async with running() as guild:
        alice = guild.user("alice")
        await alice.send("tell a story")
        await eventually(lambda: model.requests, 30)
        await alice.cancel()
        await eventually(lambda: model.hang_ups)
        assert (await alice.ask("go on")).text == "Next"


async def test_a_busy_server_is_tried_again(model, running):
    model.will(Status(503, "busy"), says("ok"))
    async with running(max_retries=1) as guild:
        assert await guild.ask("llm", QUESTION) == "ok"


@pytest.mark.parametrize(
    ("properties", "reply", "error"),
    [
        ({}, [chunk(content="Half")], "ended its answer too early"),
        ({}, [{"error": {"message": "out of memory"}}], "out of memory"),
        ({}, says(" "), "gave no answer"),
        ({"timeout": 0.5}, [HANG], "silent for 0.5 s"),
        ({"api_key_env": "NO_SUCH_KEY"}, says("ok"), "Set NO_SUCH_KEY"),
        ({"tools": ["desk.pay_little"]}, says("ok"), "would let the model reach desk.pay_much"),
    ],
)
async def test_a_failure_names_its_cause(model, running, properties, reply, error):
    model.will(reply)
    async with running(**properties) as guild:
        with pytest.raises((RemoteError, Refused), match=error):
            await guild.ask("llm", QUESTION)


async def test_the_key_reaches_neither_redis_nor_a_log(model, running, redis_server, caplog):
    caplog.set_level(logging.DEBUG)
    model.will(says("ok"), Status(401, f"Wrong key: {KEY}"))
    with redis_server.client() as client, client.monitor() as monitor:
        async with running() as guild:
            await guild.ask("llm", QUESTION)
            with pytest.raises(RemoteError, match=r"Wrong key: \[key\]"):
                await guild.ask("llm", QUESTION)
        client.echo("the end")
        written = "".join(iter(lambda: monitor.next_command()["command"], "ECHO the end"))
    assert model.keys == [KEY, KEY]
    for record in (written, caplog.text):
        assert "Wrong key" in record
        assert KEY not in record


async def test_a_local_server_needs_no_key(model, running, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    model.will(says("ok"))
    async with running() as guild:
        assert await guild.ask("llm", QUESTION) == "ok"


@pytest.mark.parametrize(
    ("properties", "error"),
    [
        ({"tools": ["dsek.count"]}, "no agent 'dsek'. Did you mean 'desk'"),
        ({"tools": ["desk.cuont"]}, "no @rpc handler 'cuont'. Did you mean 'count'"),
        ({"tools": [{"name": "desk.count", "approval": []}]}, "at least 1 item"),
        ({"tools": [{"name": "desk.count", "aproval": ["max"]}]}, "aproval"),
        ({"tools": ["desk.count", {"name": "desk.count", "approval": "max"}]}, "one name"),
        ({"handoffs": ["dsek"]}, "no agent 'dsek'"),
        ({"handoffs": ["proxy"]}, "no @rpc handler for ChatRequest"),
        ({"limit": "model"}, "no limit 'model'"),
        ({"mcp_servers": {"crm": {}}}, "either a `command` or a `url`"),
        ({"mcp_servers": {"crm": {"url": "http://localhost", "token_env": KEY}}}, "not the key itself"),
        ({"tools": ["desk"]}, "Write agent.handler"),
        ({"tools": ["desk/a.b_c", "desk/a_b.c"]}, "one name"),
        ({"base_url": ""}, "whole address"),
        ({"api_key_env": KEY}, "not the key itself"),
        ({"options": {"stream": False}}, "decides stream itself"),
    ],
)
async def test_bad_properties_are_refused(model, properties, error):
    with pytest.raises(SpecError, match=error) as refusal:
        spec_with(model, **properties)
    assert KEY not in str(refusal.value)


@asynccontextmanager
async def worker(file, url):
    code = (
        "import asyncio, sys, guild\n"
        "async def main():\n"
        "    async with guild.Guild.run(*sys.argv[1:]): await asyncio.Event().wait()\n"
        "asyncio.run(main())"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, file, url)
    try:
        yield
    finally:
        process.kill()
        await process.wait()


@pytest.mark.one_shard
async def test_a_crash_repeats_no_finished_call_even_across_a_deploy(model, redis_url, tmp_path):
    file = tmp_path / "assistant.yaml"
    text = ASSISTANT.read_text().replace("../agents", os.fspath(ROOT / "agents")) + "settings: {lease: 2s}\n"
    file.write_text(text)
    model.will(
        calls(("billing_request_refund", {"number": 1002}), saying="One moment."),
        [chunk(content="Cut o"), HANG],
        says("Done."),
    )
    async with Guild.connect(GuildBuilder.from_file(file).build_spec(), redis_url) as guild:
        events, watcher = guild.user("alice").events(), guild.user("alice").events()
        await guild.user("alice").send("refund 1002")
        async with worker(file, redis_url), asyncio.timeout(60):
            while "Cut o" not in (await anext(watcher)).text:
                pass
        file.write_text(text.replace("Be brief.", "Be kind.").replace("- billing.request_refund", ""))
        async with worker(file, redis_url):
            shown, answer = await screen_at_end(events)
    assert shown == answer.text == "One moment.\n\nDone."
    assert len(model.requests) == 3
    # A second request for the refund would have been refused.
    assert [result[:14] for result in model.tool_results()] == ["I have started"]


def test_the_sdk_is_not_imported_until_an_agent_needs_it():
    code = "from guild import *; import sys; LLMAgentProps(model='m'); sys.exit('openai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
