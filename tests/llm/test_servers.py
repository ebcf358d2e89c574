"""The ways in which servers that are "compatible" differ, as streams and schemas. No I/O."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from guild import ChatRequest
from guild.builtin.llm.calls import ToolCall
from guild.builtin.llm.completion import Completion
from guild.builtin.llm.messages import round_messages
from guild.builtin.llm.schemas import written_out
from tests.builtin.scripted_model import chunk


def read(*chunks):
    completion = Completion()
    for each in chunks:
        completion.add(each)
    return completion


def piece(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


A, B = '{"n": 1}', '{"n": 2}'
TWO_CALLS = {
    "interleaved": [
        piece("f", A[:3], index=0, id="a"),
        piece("f", B[:3], index=1, id="b"),
        piece(None, A[3:], index=0),
        piece(None, B[3:], index=1),
    ],
    "one index for all": [piece("f", A, index=0, id="a"), piece("f", B, index=0, id="b")],
    "no index and empty ids": [piece("f", A, id=""), piece("f", B, id="")],
    "one id for all": [piece("f", A, index=0, id="a"), piece("f", B, index=1, id="a")],
    "the name in each piece": [piece("f", A[:6]), piece("f", A[6:]), piece("f", ""), piece("f", B)],
    "arguments as objects": [piece("f", {"n": 1}, index=0), piece("f", {"n": 2}, index=1)],
}


@pytest.mark.parametrize("chunks", TWO_CALLS.values(), ids=TWO_CALLS)
def test_calls_stay_apart_and_whole(chunks):
    assert [(call.name, call.arguments) for call in read(*chunks).calls] == [("f", A), ("f", B)]


def test_all_that_was_attached_goes_back_whatever_its_name():
    def detail(**fields):
        return chunk(role="assistant", details=[{"type": "text", "format": "v1", "index": 0} | fields])

    signed = {"maker": {"signature": "c2lnbmVkIGFuZCBzZWFsZWQ="}}
    completion = read(
        {"choices": [], "prompt_filter_results": []},
        *(detail(text="ha"), detail(text="ha"), detail(signature="s"), detail(type="sealed", data="d")),
        chunk(
            content=[{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "So."}], pondering=""
        ),
        *(piece("f", part, index=0, id="a", extra=signed) for part in (A[:3], A[3:])),
    )
    (made,) = completion.calls
    call = ToolCall(id=made.id, name=made.name, arguments=made.arguments, attached=made.attached)
    assert round_messages(completion.text, completion.attached, [call], ["1"])[0] == {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "So."}],
        "pondering": "",
        "details": [
            {"type": "text", "format": "v1", "index": 0, "text": "haha", "signature": "s"},
            {"type": "sealed", "format": "v1", "index": 0, "data": "d"},
        ],
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "f", "arguments": A}, "extra": signed}
        ],
    }


@pytest.mark.parametrize(
    ("reasons", "ending"),
    [
        (["STOP", None], "normal"),
        (["model_length"], "length"),
        (["length", "stop"], "length"),
        (["stop", "content_filter"], "filtered"),
        (["error"], "other"),
        (["abort"], "other"),
    ],
)
def test_only_a_normal_ending_counts_as_one(reasons, ending):
    assert read(*map(chunk, reasons)).ending == ending


def test_usage_may_come_with_any_chunk_and_lack_any_count():
    counts = {"prompt_tokens": 9, "completion_tokens": None, "prompt_tokens_details": {"cached_tokens": 4}}
    usage = read(chunk("stop") | {"usage": counts}, {"usage": None}).usage("m")
    assert (usage.total_tokens, usage.cached_tokens, usage.reasoning_tokens) == (9, 4, 0)


def test_a_request_cannot_bring_a_system_prompt_among_its_rounds():
    round = {"id": "1", "conversation_id": "c", "model": "m", "messages": [{"role": "system"}]}
    with pytest.raises(ValueError, match="one message of the assistant"):
        ChatRequest(user_id="ann", text="hi", rounds=[round])


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    guest: Cat = Field(description="Who visits")


def test_a_schema_is_written_out_with_its_descriptions():
    schema = written_out(Home.model_json_schema())
    assert "$defs" not in json.dumps(schema)
    assert schema["properties"]["guest"] == Cat.model_json_schema() | {"description": "Who visits"}


def test_a_schema_that_would_double_with_each_level_keeps_references():
    cls = Cat
    for level in range(30):
        cls = create_model(f"Level{level}", left=(cls, ...), right=(cls, ...))
    schema = written_out(cls.model_json_schema())
    assert len(json.dumps(schema)) < 100_000 and len(schema["$defs"]) == 30
