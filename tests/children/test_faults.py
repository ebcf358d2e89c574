"""A child that dies, hangs, prints, or is handed values that its language holds differently."""

import asyncio
import json
import logging
import os
import signal
import subprocess
from datetime import UTC, datetime

import pytest

from guild import AgentBuilder, Chunk, Guild, GuildBuilder, RawMessage, RemoteError, Reset
from tests.support.node import node_command
from tests.support.processes import GuildProcess
from tests.support.waiting import eventually


class Fragile:
    def __init__(self, folder, url):
        self.folder, self.url, self.command = folder, url, node_command("fragile.mjs", str(folder))
        (folder / "marks").touch()

    def run(self, **settings):
        builder = GuildBuilder("faults").set_settings(retry_delay=0.01, attempts=1, **settings)
        builder.add_agent_spec(AgentBuilder.for_command("fragile", self.command).build_spec())
        return Guild.run(builder.build_spec(), self.url)

    def marks(self):
        return (self.folder / "marks").read_text().splitlines()

    async def marked(self, line, times=1):
        await eventually(lambda: self.marks().count(line) >= times, 60)

    def let_go(self):
        (self.folder / "go").touch()


@pytest.fixture
def fragile(tmp_path, redis_url):
    return Fragile(tmp_path, redis_url)


def ask(guild, key, type, **payload):
    return asyncio.create_task(guild.ask(f"fragile/{key}", RawMessage(type, payload), timeout=100))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


async def test_handlers_replay_after_each_death_and_use_up_no_attempt(fragile):
    async with fragile.run() as guild:
        waiting = ask(guild, "w", "Wait")
        working = [ask(guild, key, "Work") for key in range(5)]
        query = ask(guild, "q", "Peek")
        await fragile.marked("waiting")
        for deaths in (1, 2):
            await fragile.marked("held", 5 * deaths)
            await fragile.marked("peek", deaths)
            os.kill(killed := await ask(guild, "pid", "Pid"), signal.SIGKILL)
        fragile.let_go()
        assert await asyncio.gather(*working) == [[1, 1]] * 5
        assert await query == 0
        await guild.send("fragile/w", RawMessage("Go", {}))
        assert await waiting != killed
        assert await guild.dead_letters() == []
    once = [line for line in fragile.marks() if line not in ("held", "peek")]
    assert sorted(once) == [*(f"first {key}" for key in range(5)), "waiting"]


async def test_what_was_streamed_before_a_death_is_taken_back(fragile):
    async with fragile.run() as guild:
        seen = []
        async for item in guild.ask_stream("fragile", RawMessage("Work", {})):
            if not seen:
                os.kill(await ask(guild, "pid", "Pid"), signal.SIGKILL)
                fragile.let_go()
            seen.append(item)
    assert seen[0] == Chunk("piece") and seen[-2:] == [Reset(), Chunk("piece")]


@pytest.mark.parametrize("how", ["exit", "step", "later", "garble"])
async def test_only_the_message_that_kills_the_child_becomes_a_dead_letter(fragile, how):
    async with fragile.run() as guild:
        working = [ask(guild, key, "Work") for key in range(10)]
        await fragile.marked("held", 10)
        await guild.send("fragile/bad", RawMessage("Kill", {"how": how}))
        await guild.send("fragile/bad", RawMessage("Count", {}))
        await fragile.marked("held", 11)
        fragile.let_go()
        [letter] = await eventually(guild.dead_letters, 60)
        assert (letter.type, letter.reason) == ("Kill", "crashed")
        assert "The child process died 4 times" in letter.error
        assert await asyncio.gather(*working) == [[1, 1]] * 10
        assert await eventually(lambda: guild.state("fragile/bad")) == {"count": 1}
        if how == "later":
            assert await eventually(lambda: guild.state("fragile/undone")) == {"count": 1}
        assert await guild.dead_letters() == [letter]


async def test_a_handler_that_gets_further_each_time_is_not_given_up(fragile):
    async with fragile.run() as guild:
        assert await ask(guild, "a", "Stages", stages=5) == "through"


async def test_a_hang_is_a_death_and_times_out_no_other_handler(fragile):
    async with fragile.run(child_timeout=2) as guild:
        await guild.send("fragile/bad", RawMessage("Kill", {"how": "hang"}))
        await fragile.marked("hanging")
        assert await ask(guild, "good", "Quick") == 1
        await fragile.marked("hanging", 2)


async def test_messages_wait_while_the_child_cannot_start(fragile, caplog):
    async with fragile.run(retry_max_delay=0.2) as guild:
        (fragile.folder / "broken").touch()
        os.kill(await ask(guild, "pid", "Pid"), signal.SIGKILL)
        await eventually(lambda: "was killed by signal 9" in caplog.text)
        quick = ask(guild, "a", "Quick")
        await eventually(lambda: caplog.text.count("Error: the database is away\\n") >= 6, 60)
        (fragile.folder / "broken").unlink()
        assert await quick == 1


async def test_what_it_prints_goes_to_the_log(fragile, caplog):
    caplog.set_level(logging.INFO, "guild")
    async with fragile.run() as guild:
        pid = await ask(guild, "a", "Print")
        await eventually(lambda: "Error: stray" in caplog.text)
        assert await ask(guild, "a", "Pid") == pid
    for line in (
        'stdout=\'{"jsonrpc"',
        "stderr='to stderr'",
        "stdout='\ufffd'",
        "x […]'",
        "stdout='unfinished'",
    ):
        assert line in caplog.text
    assert not is_running(pid)


async def test_a_hung_child_and_its_own_children_end_with_a_killed_worker(fragile):
    file = fragile.folder / "guild.json"
    file.write_text(json.dumps({"id": "faults", "agents": [{"id": "fragile", "command": fragile.command}]}))
    with GuildProcess.worker(file, url=fragile.url) as worker:
        async with Guild.connect("faults", fragile.url) as guild:
            pids = await ask(guild, "a", "Spawn")
            await guild.send("fragile", RawMessage("Kill", {"how": "hang"}))
            await fragile.marked("hanging")
        assert all(map(is_running, pids))
        worker.kill()
        await eventually(lambda: not any(map(is_running, pids)))


async def test_no_value_changes_in_silence(fragile):
    async with fragile.run() as guild:
        sent = {
            "safe": 2**53 - 1,
            "large": 2**53 + 1,
            "huge": -(10**40),
            "float": 1e18,
            "text": "😀\n",
            "none": None,
        }
        echoed, kinds = await ask(guild, "a", "Echo", **sent)
        assert (echoed, type(echoed["float"])) == (sent, float)
        assert kinds == ["number", "bigint", "bigint", "number", "string", "object"]
        moment = datetime(2030, 1, 2, 3, 4, 5, 678901, UTC)
        assert (await ask(guild, "a", "Echo", at=moment))[0] == {"at": "2030-01-02T03:04:05.678901Z"}
        large = "é" * 1_000_000
        assert (await ask(guild, "a", "Echo", text=large))[0] == {"text": large}
        deep = json.loads("[" * 99 + "]" * 99)
        for to in ("state", "send"):
            with pytest.raises(RemoteError, match="max_nesting"):
                await ask(guild, "a", "Bury", deep=deep, to=to)
        for name in ("date", "bytes", "nan", "hole"):
            with pytest.raises(RemoteError, match=r"InvalidMessage: state\.value"):
                await ask(guild, "a", "Keep", name=name)
        *results, refused = await ask(guild, "a", "Results")
        assert results == [True, True, str(2**70)] and "result is an instance of Date" in refused


async def test_a_wrong_call_fails_its_handler_and_not_the_process(fragile):
    async with fragile.run() as guild:
        pid = await ask(guild, "a", "Pid")
        with pytest.raises(RemoteError, match=r"calls\.0\.send\.to: Input should be a valid string"):
            await ask(guild, "a", "Misuse", to=5)
        with pytest.raises(RemoteError, match="UnknownAgent"):
            await ask(guild, "a", "Misuse", to="nobody")
        with pytest.raises(RemoteError, match="only reads"):
            await ask(guild, "a", "Meddle")
        assert await ask(guild, "a", "Pid") == pid
