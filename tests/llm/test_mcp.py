"""Tools from real MCP servers."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from guild import ChatRequest, Guild, RemoteError
from tests.builtin.scripted_model import calls, says
from tests.llm.files_server import over_http
from tests.llm.screens import first_turn, the_question
from tests.support.ports import HOST, Port
from tests.support.waiting import eventually

HELLO = ChatRequest(user_id="ann", text="hi")


def running(folder, server, tools=()):
    properties = {"model": "m", "mcp_servers": {"files": server}, "tools": list(tools), "tool_timeout": 60}
    agents = [
        {"id": "proxy", "class_name": "guild.UserProxyAgent", "properties": {"default_target": "llm"}},
        {"id": "llm", "class_name": "guild.LLMAgent", "properties": properties},
    ]
    (file := folder / "guild.json").write_text(json.dumps({"id": "g", "agents": agents}))
    return Guild.run(file, "memory://")


async def test_a_command_runs_in_the_guild_files_folder_and_is_started_again(model, tmp_path):
    (tmp_path / "a").write_text("apples")
    model.will(calls(("files_read", {"name": "a"}), ("files_read", {"name": "b"}), ("files_crash", {})))
    model.will(calls(("files_remove", {"name": "a"})), says("ok"))
    command = [sys.executable, str(Path(__file__).with_name("files_server.py"))]
    async with running(
        tmp_path, {"command": command}, [{"name": "files.remove", "approval": "user"}]
    ) as guild:
        await guild.user("ann").send("hi")
        question = await the_question(guild.user("ann"))
        assert (tmp_path / "a").exists()
        await guild.user("ann").answer(question.id, True)
        assert (await first_turn(guild.user("ann"))).answer == "ok"
    read, missing, crashed, removed = model.tool_results()
    assert (read, removed) == ("apples", "removed")
    assert missing.startswith("Error:") and "no such file" in missing and "do not repeat it" in crashed
    assert model.requests[0]["tools"][0]["function"]["description"] == "Read a file."


async def test_a_url_gets_its_token_and_mistakes_are_named(model, tmp_path, monkeypatch):
    port = Port()
    server, files = over_http(port.number), {"url": f"http://{HOST}:{port.number}/mcp", "token_env": "TOKEN"}
    serving = asyncio.create_task(server.serve())
    try:
        await eventually(lambda: server.started, 60)
        async with running(tmp_path, files | {"only": ["read"]}) as guild:
            with pytest.raises(RemoteError, match="Set TOKEN"):
                await guild.ask("llm", HELLO)
            monkeypatch.setenv("TOKEN", "wrong")
            with pytest.raises(RemoteError, match="'files' cannot be used"):
                await guild.ask("llm", HELLO)
            monkeypatch.setenv("TOKEN", "sesame")
            model.will(calls(("files_read", {"name": __file__}), ("files_crash", {})), says("ok"))
            await guild.ask("llm", HELLO)
        async with running(tmp_path, files, [{"name": "files.remvoe", "approval": "max"}]) as guild:
            with pytest.raises(RemoteError, match="Did you mean 'remove'"):
                await guild.ask("llm", HELLO)
    finally:
        server.should_exit = True
        await serving
        port.release()
    read, hidden = model.tool_results()
    assert "real MCP servers" in read and "There is no tool 'files_crash'" in hidden
