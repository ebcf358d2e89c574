"""The release's names, signatures, flags, routes and guild files. If this fails, change the code."""

import json

import pytest

from tests.released.surface import SNAPSHOT, breaks, current

RELEASED = json.loads(SNAPSHOT.read_text())


def test_all_that_was_released_still_works_as_it_did(monkeypatch):
    monkeypatch.delenv("SHOP_TARGET", raising=False)
    assert list(breaks(RELEASED, current())) == []


def changed(path, **facts):
    return {**RELEASED, path: {**RELEASED.get(path, {}), **facts}}


@pytest.mark.parametrize(
    "path",
    [
        "guild.rpc",
        "guild.Context.step",
        "guild.Guild.send delay",
        "guild.Refused.reason",
        "guild.Settings lease",
        "guild.testing.GuildUnderTest.advance",
        "$ guild worker --agent",
        "$ guild dead retry",
        "POST /v1/chat",
        "GET /metrics",
        "other /v1/ws",
        "file shop.yaml/agents/0/id",
    ],
)
def test_a_removal_is_found(path):
    without = {other: facts for other, facts in RELEASED.items() if other != path}
    assert list(breaks(RELEASED, without)) == [f"{path} is gone."]


@pytest.mark.parametrize(
    ("path", "facts", "allowed"),
    [
        ("guild.Guild.send priority", {"required": False}, True),
        ("guild.Guild.send priority", {"required": True}, False),
        ("guild.Guild.send delay", {"required": True}, False),
        ("guild.Guild.send delay", {"position": 2}, True),
        ("guild.Guild.send message", {"position": 2}, False),
        ("guild.Guild.send message", {"required": False, "default": "None"}, True),
        ("guild.Guild.send", {"async": False}, False),
        ("guild.Guild.shout text", {"required": True}, True),
        ("guild.Settings max_sends", {"default": 10**6}, True),
        ("guild.Settings max_sends", {"default": 10}, False),
        ("guild.Settings attempts", {"default": 4}, False),
        ("guild.AskTimeout", {"bases": ["GuildError"]}, False),
        ("$ guild worker --quiet", {"required": False}, True),
        ("$ guild worker --zone", {"required": True}, False),
    ],
)
def test_additions_pass_and_incompatible_changes_do_not(path, facts, allowed):
    assert (not list(breaks(RELEASED, changed(path, **facts)))) == allowed
