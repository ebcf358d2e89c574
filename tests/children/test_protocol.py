"""The protocol as its page describes it, and what a check says of a child that cannot be used."""

import json
import re
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from guild import AgentBuilder, Guild, GuildBuilder, RawMessage, SpecError
from guild.children.process import Process
from guild.children.protocol import protocol_schema
from guild.spec.files import load_spec
from tests.support.node import node_command
from tests.support.processes import ROOT, run_guild

BARE = [sys.executable, "-S", str(Path(__file__).with_name("bare_agent.py"))]
SCHEMA = json.loads((ROOT / "docs/protocol.schema.json").read_text())
SHAPES = {
    "initialize": "Initialize",
    "handle": "Handle",
    "resume": "Resume",
    "step": "StepAddress",
    "report": "Report",
}


def check(params, method):
    Draft202012Validator(SCHEMA | {"$ref": f"#/$defs/{SHAPES[method]}"}).validate(params)


async def test_an_agent_with_no_sdk_handles_a_message_and_runs_a_step(url, monkeypatch):
    said, write = [], Process._write
    monkeypatch.setattr(Process, "_write", lambda self, message: (said.append(message), write(self, message)))
    spec = (
        GuildBuilder("bare").add_agent_spec(AgentBuilder.for_command("sum", BARE).build_spec()).build_spec()
    )
    async with Guild.run(spec, url) as guild:
        assert [await guild.ask("sum", RawMessage("Add", {"n": n})) for n in (1, 10**30)] == [
            2,
            2 * 10**30 + 2,
        ]
    assert {message["method"] for message in said} == {"initialize", "handle", "step", "resume"}
    for message in said:
        check(message["params"], message["method"])


def test_the_schema_and_the_page_are_up_to_date():
    assert protocol_schema() == SCHEMA, "python -m guild.children.protocol > docs/protocol.schema.json"
    page = (ROOT / "docs/protocol.md").read_text()
    for shape in SCHEMA["$defs"].values():
        op = shape["properties"].get("op", {})
        for word in {*shape["properties"], *op.get("enum", [op.get("const", "op")])}:
            assert re.search(rf"`{word}\??`", page), f"docs/protocol.md does not mention `{word}`"
    shown = [json.loads(line) for line in re.findall(r"^[←→] (.*)", page, re.MULTILINE)]
    for message in (with_method := [each for each in shown if "method" in each]):
        check(message["params"], message["method"])
    assert len(with_method) == 6
    assert len(Path(BARE[-1]).read_text().splitlines()) < 100


def declaring(**declaration):
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"protocol": 1, "handlers": [], **declaration}})
    return ["sh", "-c", 'read _; echo "$0" >&0; read _', line]


def guild_file(folder, **agent):
    settings = {"child_timeout": agent.pop("child_timeout", 30)}
    text = (
        f"id: shop\nsettings: {json.dumps(settings)}\nagents:\n  - {json.dumps({'id': 'pricing', **agent})}\n"
    )
    (folder / "guild.yaml").write_text(text)
    return folder / "guild.yaml"


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        ({"command": ["no-such-program"]}, "cannot be run: No such file or directory: 'no-such-program'"),
        ({"command": "node pricing.mjs"}, "which is a list as in [node, pricing.mjs]"),
        ({"command": ["./guild.yaml"]}, "Permission denied"),
        ({"command": []}, "A command is a program and its arguments"),
        ({"command": ["true"], "class_name": "guild.LLMAgent"}, "not both"),
        ({}, "'class_name' is missing"),
        (
            {"command": ["true"]},
            "exited with status 0 before it had declared its handlers. Does it call serve",
        ),
        (
            {"command": ["sh", "-c", "echo no key >&2; exit 7"]},
            "status 7 before it had declared its handlers. It printed: no key",
        ),
        ({"command": ["sleep", "60"], "child_timeout": 0.2}, "did not answer within settings.child_timeout"),
        ({"command": ["sh", "-c", "echo [] >&0; sleep 60"]}, "not a message of the protocol"),
        ({"command": [*BARE, "2"]}, "speaks version 2 of the protocol, and this Guild speaks version 1"),
        ({"command": declaring(handlers=[{"name": "A"}])}, "handlers.0.kind: Field required"),
        ({"command": declaring(handlers=[{"name": "close", "kind": "rpc"}])}, "is Guild's own"),
        (
            {"command": declaring(handlers=[{"name": "A", "kind": "rpc", "timeout": "soon"}])},
            "not a duration",
        ),
        ({"command": declaring(signals=["A"], schemas={"A": {"type": 5}})}, "not a JSON Schema"),
    ],
)
def test_a_child_that_cannot_be_used_is_reported_at_its_line(tmp_path, agent, problem):
    with pytest.raises(SpecError) as raised:
        load_spec(guild_file(tmp_path, **agent))
    [found] = raised.value.problems
    assert problem in str(found) and found.line == 4


def test_validate_names_the_agents_that_the_program_has(tmp_path):
    done = run_guild("validate", guild_file(tmp_path, command=node_command("twin.mjs")))
    assert done.returncode != 0
    assert "cannot serve 'pricing': serve() was given twin." in " ".join(done.stderr.split())


def test_a_client_of_a_declared_guild_needs_no_program(tmp_path):
    spec = load_spec(guild_file(tmp_path, command=["no-such-program", 8080]), import_classes=False)
    assert spec.agents[0].command == ("no-such-program", "8080")
