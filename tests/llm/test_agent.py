"""`LLMAgent`'s function tools, approvals, history, handoffs, typed output and usage."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from guild import (
    Agent,
    ChatRequest,
    Context,
    DefinitionError,
    GuildBuilder,
    LLMAgent,
    ModelError,
    Refused,
    RemoteError,
    Usage,
    UserProxyAgent,
    rpc,
    tool,
)
from tests.builtin.scripted_model import Status, calls, chunk, ending, says
from tests.llm.screens import first_turn, the_question
from tests.support.guilds import spec_of
from tests.support.waiting import eventually

DONE = []


class Mail(BaseModel):
    text: str


class Mails(BaseModel):
    texts: list[str]


class Ticket(BaseModel):
    topic: Literal["bill", "parcel"]


class Pay(BaseModel):
    amount: int


class Spent(BaseModel):
    tokens: int = 0


class Clerk(LLMAgent):
    state: Spent

    @tool
    def look_up(self, json: Annotated[int, Field(description="A number")], size: int = 5) -> Mail:
        """Find it."""
        DONE.append(json)
        return Mail(text="x" * size)

    @tool
    async def fail(self, politely: bool) -> None:
        raise Refused("Not today.") if politely else RuntimeError("the password is hunter2")

    @tool(approval=lambda amount: None if amount < 10 else "user" if amount < 100 else ["max", "mia"])
    async def refund(self, amount: int, ctx: Context, currency: str = "EUR") -> str:
        await ctx.step("pay", DONE.append, ctx.idempotency_key("pay"))
        return f"paid {amount}"

    @rpc
    async def classify(self, message: Mail, ctx: Context) -> Ticket:
        return await self.complete(ctx, message.text, output=Ticket)

    @rpc
    async def measure(self, message: Mails, ctx: Context) -> list[list[int]]:
        return [await self.complete(ctx, text, output=list[int]) for text in message.texts]

    async def on_usage(self, usage: Usage, ctx: Context) -> None:
        self.state.tokens += usage.total_tokens


class Bank(Agent):
    @rpc
    async def pay(self, message: Pay, ctx: Context) -> str:
        return "paid" if await ctx.ask_user("Pay?", user_id="mia", expect=bool) else "declined"


class Human(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        return await ctx.forward("llm") if message.text == "bye" else f"{len(message.history)} before"


@pytest.fixture
def running(model, run_guild):
    """Each handler runs twice, as after a crash."""
    DONE.clear()

    def run(cls=Clerk, *, proxy=(), other=(), may_raise=(), **properties):
        spec = spec_of(
            proxy=(UserProxyAgent, {"properties": {"default_target": "llm", **dict(proxy)}}),
            llm=(cls, {"properties": {"model": "m", "max_retries": 0, **properties}}),
            other=(LLMAgent, {"description": "Knows bills", "properties": {"model": "m", **dict(other)}}),
            bank=Bank,
            human=Human,
        )
        return run_guild(spec, replay=True, may_raise=may_raise)

    return run


def roles(request):
    return " ".join(message["role"] for message in request["messages"])


def offered(request):
    return {each["function"]["name"]: each["function"] for each in request["tools"]}


async def test_function_tools_are_described_checked_and_run_once(model, running):
    wanted = [("look_up", {"json": 7}), ("look_up", {"json": "x", "sise": 1})]
    model.will(calls(*wanted, ("fail", {"politely": True}), ("fail", {"politely": False})), says("ok"))
    async with running() as guild:
        await guild.user("ann").send("hi")
        screen = await first_turn(guild.user("ann"))
        assert await guild.state("llm/ann") == {"tokens": 36}
    found, wrong, refused, failed = model.tool_results()
    assert (found, refused, failed) == ('{"text":"xxxxx"}', "Refused: Not today.", "Error: The tool failed.")
    assert "json: Input should be a valid integer" in wrong and "sise: Extra inputs" in wrong
    assert DONE == [7]
    assert [status for _, status in screen.tools] == [
        "running",
        "done",
        "failed",
        "running",
        "refused",
        "running",
        "failed",
    ]
    tools = offered(model.requests[0])
    assert (tools["look_up"]["description"], tools["look_up"]["parameters"]["required"]) == (
        "Find it.",
        ["json"],
    )
    assert tools["look_up"]["parameters"]["properties"]["json"]["description"] == "A number"
    assert list(tools["refund"]["parameters"]["properties"]) == ["amount", "currency"]


@pytest.mark.parametrize("shown", [False, True])
async def test_a_user_sees_results_only_if_the_agent_shows_them(model, running, shown):
    model.will(calls(("look_up", {"json": 7})), says("ok"))
    async with running(show_tool_results=shown) as guild:
        await guild.user("ann").ask("hi")
        events = guild.user("ann").events("0")
        everything = [await anext(events) for _ in range(3)], await guild.user("ann").history()
    assert ("xxxxx" in repr(everything)) == shown


async def test_each_call_of_a_tool_has_its_own_steps_and_keys(model, running):
    model.will(calls(("refund", {"amount": 1}), ("refund", {"amount": 1})), says("ok"))
    async with running() as guild:
        await guild.user("ann").ask("hi")
    assert len(DONE) == len(set(DONE)) == 2


@pytest.mark.parametrize(
    ("call", "approver", "answer", "result"),
    [
        (("refund", {"amount": 500}), "mia", True, "paid 500"),
        (("refund", {"amount": 50}), "ann", False, "Refused: The call was not approved"),
        (("refund", {"amount": 500}), "max", None, "Refused: Nobody approved"),
        (("bank_pay", {"amount": 5}), "mia", True, "paid"),
    ],
)
async def test_an_approval_may_take_days(model, running, call, approver, answer, result):
    model.will(calls(call), says("Told."))
    async with running(tools=["bank.pay"]) as guild:
        await guild.user("ann").send("hi")
        question = await the_question(guild.user(approver))
        await guild.advance("8d" if answer is None else "3d")
        assert not DONE
        if answer is not None:
            await guild.user(approver).answer(question.id, answer)
        assert (await first_turn(guild.user("ann"))).answer == "Told."
    assert model.tool_results()[0].startswith(result)
    assert len(DONE) == (result == "paid 500")


async def test_the_question_shows_the_tool_its_arguments_and_whom_it_is_for(model, running):
    model.will(calls(("refund", {"amount": 500}), ("bank_pay", {"amount": 5})), says("No."))
    async with running(tools=[{"name": "bank.pay", "approval": "user"}]) as guild:
        await guild.user("ann").send("hi")
        texts = []
        for user in map(guild.user, ("max", "ann")):
            texts.append((question := await the_question(user)).text)
            await user.answer(question.id, False)
        screen = await first_turn(guild.user("ann"))
    assert texts == [
        'Allow refund for ann?\n{"currency": "EUR", "amount": 500}',
        'Allow bank_pay?\n{"amount": 5}',
    ]
    assert [status for _, status in screen.tools] == ["waiting", "refused"] * 2


async def test_a_call_that_needs_the_users_approval_does_not_run_without_a_user(model, running):
    model.will(calls(("refund", {"amount": 50})), says('{"topic": "bill"}'))
    async with running() as guild:
        await guild.ask("llm", Mail(text="hi"))
    assert "there is no user" in model.tool_results()[0] and not DONE


async def test_later_turns_of_the_thread_have_the_calls_until_it_is_cleared(model, running):
    thought = [chunk(reasoning_content="hm"), *says("Found.")]
    model.will(calls(("look_up", {"json": 7}), saying="Wait."), thought, *[says("ok")] * 3)
    async with running() as guild:
        thread = guild.user("ann").thread("t")
        await thread.ask("one")
        await thread.ask("two")
        await guild.user("ann").ask("elsewhere")
        await thread.clear()
        await thread.ask("three")
    _, _, second, elsewhere, cleared = model.requests
    assert second["messages"][:3] == model.requests[1]["messages"]
    assert second["messages"][3] == {"role": "assistant", "content": "Found.", "reasoning_content": "hm"}
    assert roles(elsewhere) == roles(cleared) == "user"


async def test_the_historys_bounds_never_part_a_call_from_its_result(model, running):
    for _ in range(4):
        model.will(*[calls(*[("look_up", {"json": 7, "size": 200})] * 2)] * 2, says("ok"))
    async with running(proxy={"max_history_messages": 4, "max_history_bytes": 3000}) as guild:
        for _ in range(4):
            await guild.user("ann").ask("hi")
    for request in model.requests:
        assert re.fullmatch(r"(user( assistant tool tool)*( assistant |$))+", roles(request))
    assert roles(model.requests[-3]).count("tool") == 6


async def test_a_cancelled_turn_leaves_what_its_tools_had_done(model, running):
    model.will(calls(("refund", {"amount": 1}), ("refund", {"amount": 500})), says("ok"))
    async with running() as guild:
        await guild.user("ann").send("hi")
        await the_question(guild.user("mia"))
        await guild.wait_idle()
        await guild.user("ann").cancel()
        await guild.user("ann").ask("and now?")
        assert await guild.user("mia").questions() == []
    assert roles(model.requests[1]) == "user assistant tool tool assistant user"
    assert [result[:21] for result in model.tool_results()] == ["paid 1", "Error: The turn ended"]


async def test_a_handoff_carries_the_history_and_lasts_for_the_thread(model, running):
    model.will(calls(("look_up", {"json": 7})), says("Found."), calls(("transfer_to_other", {})))
    model.will(says("B1"), says("B2"), says("A1"), calls(("transfer_to_llm", {})), says("A2"), says("A3"))
    other = {"system_prompt": "B", "handoffs": ["llm"]}
    async with running(system_prompt="A", handoffs=["other"], other=other) as guild:
        ann = guild.user("ann")
        chats = [ann, ann, ann, ann.thread("t"), ann, ann]
        assert [(await chat.ask("hi")).text for chat in chats] == ["Found.", "B1", "B2", "A1", "A2", "A3"]
    assert "".join(request["messages"][0]["content"] for request in model.requests) == "AAABBABAA"
    assert roles(model.requests[3]) == "system user assistant tool assistant user assistant tool"
    assert "Knows bills" in offered(model.requests[0])["transfer_to_other"]["description"]


async def test_another_model_gets_the_calls_as_text(model, running):
    model.will(calls(("look_up", {"json": 7}), ("transfer_to_other", {})), says("ok"))
    async with running(handoffs=["other"], other={"model": "n"}) as guild:
        await guild.user("ann").ask("hi")
    assert roles(model.requests[1]) == "user"
    assert 'look_up({"json": 7}) returned: {"text":"xxxxx"}' in model.requests[1]["messages"][0]["content"]


async def test_a_plain_agent_keeps_the_thread_until_it_forwards_it_back(model, running):
    model.will(calls(("transfer_to_human", {})), says("Back"), says("Still"))
    async with running(handoffs=["human"]) as guild:
        answers = [(await guild.user("ann").ask(text)).text for text in ("hi", "hi", "bye", "hi")]
    assert answers == ["0 before", "2 before", "Back", "Still"]


async def test_handoffs_cannot_go_round_for_ever(model, running):
    model.will(*[calls(("transfer_to_other", {})), calls(("transfer_to_llm", {}))] * 9)
    async with running(handoffs=["other"], max_rounds=3, other={"handoffs": ["llm"]}) as guild:
        with pytest.raises(Refused, match="too many steps"):
            await guild.user("ann").ask("hi")
    assert len(model.requests) == 3


async def test_a_model_that_is_a_tool_is_described_by_its_agent_and_leaves_no_notes(model, running):
    model.will(calls(("other_chat", {"text": "?"})), calls(("inner", {})), says("!"), says("ok"), says("ok"))
    async with running(tools=["other.chat"]) as guild:
        await guild.user("ann").ask("hi")
        await guild.user("ann").ask("hi")
    assert offered(model.requests[0])["other_chat"]["description"] == "Knows bills"
    assert model.tool_results() == ["!"]


async def test_a_wrong_output_goes_back_to_the_model(model, running):
    model.will(
        calls(("look_up", {"json": 7})), says('{"topic": "cats"}'), says('```json\n{"topic": "bill"}\n```')
    )
    async with running() as guild:
        assert await guild.ask("llm", Mail(text="hi"), expect=Ticket) == Ticket(topic="bill")
    first, _, last = model.requests
    assert "parcel" in first["messages"][0]["content"] and "response_format" not in first
    assert "topic: Input should be 'bill' or 'parcel'" in last["messages"][-1]["content"]
    assert last["response_format"]["json_schema"]["schema"] == Ticket.model_json_schema()


async def test_wrong_outputs_are_bounded_and_still_counted(model, running):
    model.will(*[says("no")] * 5)
    async with running(output_retries=1, structured_output=False, may_raise=ModelError) as guild:
        with pytest.raises(RemoteError, match="did not fit in 2 tries"):
            await guild.ask("llm", Mail(text="hi"))
        assert await guild.state("llm") == {"tokens": 36}
    assert ["response_format" in request for request in model.requests] == [False, False]


async def test_a_handler_may_complete_twice_and_an_output_need_not_be_a_model(model, running):
    model.will(says('{"result": [1]}'), says('{"result": [2, 3]}'))
    async with running() as guild:
        assert await guild.ask("llm", Mails(texts=["a", "b"])) == [[1], [2, 3]]


@pytest.mark.parametrize("reason", ["length", "content_filter", "insufficient_system_resource"])
async def test_an_output_that_did_not_finish_is_no_result(model, running, reason):
    model.will([chunk(content='{"topic": "bill"}'), *ending(reason)])
    async with running(may_raise=ModelError) as guild:
        with pytest.raises((Refused, RemoteError)):
            await guild.ask("llm", Mail(text="hi"))


async def test_a_chat_answer_that_was_cut_off_says_so(model, running):
    model.will([chunk(content="First"), *ending("length")])
    async with running() as guild:
        assert (await guild.user("ann").ask("hi")).text.startswith("First\n\n[This answer was cut off")


async def test_retry_after_is_honoured(model, running):
    model.will(Status(429, "slow down", {"Retry-After": "600"}), says("ok"))
    async with running(max_retries=1, proxy={"turn_timeout": "1h"}) as guild:
        await guild.user("ann").send("hi")
        await guild.advance("8m")
        assert len(model.requests) == 1
        await guild.advance("2m")
        assert (await first_turn(guild.user("ann"))).answer == "ok"


async def test_azure_gets_its_version_and_header_and_an_option_can_be_left_out(model, running):
    model.will(says("ok"))
    url = f"{model.url}/deployments/d?api-version=2024-10-21"
    async with running(base_url=url, options={"stream_options": None}) as guild:
        await guild.user("ann").ask("hi")
    assert model.heads[0].startswith("POST /v1/deployments/d/chat/completions?api-version=2024-10-21 ")
    assert f"api-key: {model.keys[0]}" in model.heads[0]
    assert "stream_options" not in model.requests[0]


async def test_requests_share_a_limit(model, run_guild, tmp_path):
    agent = {"id": "llm", "class_name": "guild.LLMAgent", "properties": {"model": "m", "limit": "model"}}
    file = tmp_path / "guild.json"
    file.write_text(json.dumps({"id": "g", "limits": {"model": {"rate": "1/1h"}}, "agents": [agent]}))
    model.will(says("ok"), says("ok"))
    async with run_guild(GuildBuilder.from_file(file).build_spec()) as guild:
        asks = [
            guild.ask_stream(f"llm/{user}", ChatRequest(user_id=user, text="hi"), timeout="2h")
            for user in "ab"
        ]
        await eventually(lambda: model.requests, 60)
        await guild.advance("50m")
        assert len(model.requests) == 1
        await guild.advance("11m")
        assert [await each.result() for each in asks] == ["ok", "ok"]


async def test_the_shipped_assistant_hands_off_to_tools_of_which_one_needs_approval(model, run_guild):
    broken = ("send_replacement", {"order_number": 1001, "fault": "leaks"})
    model.will(calls(("transfer_to_repairs", {})), calls(("warranty_months", {"item": "kettle"}), broken))
    model.will(says("Sent."))
    async with run_guild(Path("config/assistant.yaml"), replay=True) as guild:
        await guild.user("ann").send("My kettle leaks.")
        await guild.user("manager").answer((await the_question(guild.user("manager"))).id, True)
        assert (await first_turn(guild.user("ann"))).answer == "Sent."
        assert await guild.state("repairs/ann") == {"tokens": 36}
    assert [result[:12] for result in model.tool_results()[1:]] == ["12", "A new kettle"]


async def loose(self, amount): ...


async def starred(self, *amounts: int): ...


def plain(self, ctx: Context): ...


async def sound(self, amount: int): ...


@pytest.mark.parametrize(
    ("method", "approval", "error"),
    [
        (loose, None, "Annotate it"),
        (starred, None, "by name"),
        (plain, None, "must be async"),
        (sound, [], "one or more user ids"),
        (sound, True, "one or more user ids"),
        (sound, lambda amuont: None, "takes 'amuont'"),
    ],
)
def test_a_mistake_in_a_tool_shows_when_it_is_defined(method, approval, error):
    with pytest.raises(DefinitionError, match=error):
        tool(approval=approval)(method)
