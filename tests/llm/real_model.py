"""`LLMAgent` against a real server. This file's name leaves it to `make test-llm`."""

import asyncio
import logging
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel

from guild import Context, Guild, LLMAgent, Request, Usage, UserProxyAgent, rpc, tool
from tests.support.guilds import spec_of
from tests.support.ports import HOST, Port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
MODEL = str(ROOT / ".tools/llm/model")

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def base_url():
    port = Port()
    address = f"http://{HOST}:{port.number}"
    options = f"--host {HOST} --port {port.number} --device cpu --dtype float32"
    server = subprocess.Popen([ROOT / ".tools/llm/bin/transformers", "serve", MODEL, *options.split()])

    def is_ready():
        if server.poll() is not None:
            raise RuntimeError("The model's server has ended. Its output says why.")
        return httpx.get(f"{address}/health", trust_env=False).is_success

    try:
        wait_until(is_ready, 900, ignoring=httpx.TransportError, interval=0.5)
        yield f"{address}/v1"
    finally:
        server.kill()
        server.wait()
        port.release()


class Parcel(BaseModel):
    city: str
    days: int


class Where(Request[Parcel]):
    text: str


class Seen(BaseModel):
    tokens: list[tuple[int, int]] = []
    looked_up: list[int] = []


class Tracker(LLMAgent):
    state: Seen

    @tool
    async def track_order(self, number: int, ctx: Context) -> str:
        """Find where an order is."""
        self.state.looked_up.append(number)
        return "The order is in Tromso, and arrives in 6 days."

    @rpc
    async def where(self, message: Where, ctx: Context) -> Parcel:
        return await self.complete(ctx, message.text, output=Parcel)

    async def on_usage(self, usage: Usage, ctx: Context) -> None:
        self.state.tokens.append((usage.prompt_tokens, usage.completion_tokens))


@pytest.fixture
async def guild(base_url, redis_url, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def properties(most_tokens):
        options = {"temperature": 0, "max_tokens": most_tokens}
        return {"properties": {"model": MODEL, "base_url": base_url, "timeout": "10m", "options": options}}

    spec = spec_of(
        proxy=(UserProxyAgent, {"properties": {"default_target": "chat", "turn_timeout": "10m"}}),
        chat=(LLMAgent, properties(10)),
        tracker=(Tracker, properties(64)),
    )
    async with Guild.run(spec, redis_url) as guild:
        yield guild


@pytest.fixture
def alice(guild):
    return guild.user("alice")


async def test_it_calls_a_tool_and_gives_a_typed_result(guild):
    try:
        parcel = await guild.ask("tracker", Where(text="Where is order 1003?"), timeout="15m")
    finally:
        print(f"\n{(seen := await guild.state('tracker', expect=Seen))!r}")
    print(repr(parcel))
    assert seen.looked_up == [1003]
    assert parcel == Parcel(city="Tromso", days=6)


async def test_it_streams_answers_and_counts_their_tokens(alice, caplog):
    caplog.set_level(logging.INFO, "guild")
    events = alice.events()
    for question in ("What is the capital of France?", "And of Norway?"):
        answer, pieces = await alice.ask(question), []
        while not (event := await anext(events)).ends_turn:
            if event.kind == "chunk":
                pieces.append(event.text)
        print(f"\n{question}\n  {answer.text!r} in {len(pieces)} pieces")
        assert len(pieces) > 1
        assert "".join(pieces) == answer.text
    usage = re.findall(r"prompt_tokens=(\d+) completion_tokens=(\d+)", caplog.text)
    print(f"Tokens in and out: {usage}")
    assert int(usage[-1][0]) > int(usage[0][0]), "The second prompt should hold the first turn."


async def test_a_cancel_ends_the_turn_and_the_next_one_is_answered(alice):
    events = alice.events()
    await alice.send("Tell me a long story about a kettle.")
    async with asyncio.timeout(300):
        while (await anext(events)).kind != "chunk":
            pass
        await alice.cancel()
        while not (event := await anext(events)).ends_turn:
            pass
    assert event.message.title == "Cancelled"
    assert (await alice.ask("Say hello.")).text
