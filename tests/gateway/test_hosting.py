"""Development mode, mounting, and the commands."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import jwt
import pytest
from fastapi import FastAPI
from websockets.exceptions import InvalidStatus

from guild import InvalidValue
from guild.gateway import create_app
from tests.support.gateways import SECRET, serving
from tests.support.servers import PROJECT


async def test_development_mode_serves_this_machines_own_pages_only(guild):
    async with serving(guild, secret=None) as site:
        assert (await site.http.get("/v1/me")).status_code == 401
        mine = await site.http.get("/v1/me?user=alice", headers={"Origin": site.url})
        assert mine.json()["user_id"] == "alice"
        for headers in (
            {"Host": "rebound.example"},
            {"Host": "localhost.example"},
            {"Origin": "https://other.example"},
            {"Origin": "http://localhost:1"},
            {"Origin": "null"},
            {"X-Forwarded-For": "127.0.0.1"},
        ):
            assert (await site.http.get("/v1/me?user=alice", headers=headers)).status_code == 403, headers
        with pytest.raises(InvalidStatus, match="403"):
            await site.connect("/v1/ws?user=alice", origin="https://other.example")
        async with site.connect("/v1/ws?user=alice", origin=site.url) as socket:
            assert json.loads(await socket.recv())["user_id"] == "alice"


@asynccontextmanager
async def mounted(gateway, peer="127.0.0.1"):
    """No lifespan event reaches either app."""
    host = FastAPI()
    host.mount("/chat", gateway)
    transport = httpx.ASGITransport(host, client=(peer, 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost/chat") as http:
        yield http
    await gateway.state.gateway.access.close()


async def test_a_mounted_gateway_with_no_sign_in_refuses_other_machines(guild):
    async with mounted(create_app(guild), peer="192.0.2.7") as http:
        assert (await http.get("/v1/me?user=alice")).status_code == 403


async def from_cookie_later(connection):
    return connection.cookies.get("name")


@pytest.mark.parametrize("identify", [from_cookie_later, lambda connection: connection.cookies.get("name")])
async def test_a_mounted_gateway_connects_at_first_use_and_asks_its_host_for_the_user(
    guild, redis_url, identify
):
    gateway = create_app(guild.id, redis_url, identify=identify, allowed_origins=["https://shop.example"])
    async with mounted(gateway) as http:
        assert (await http.get("/v1/me?user=alice")).status_code == 401
        http.cookies["name"] = "carol"
        answer = await http.post("/v1/chat?wait=true", json={"content": "hi", "target": "sales"})
        assert answer.json()["text"] == "This is sales/carol"
        assert (await http.get("/static/chat/main.js")).status_code == 200

        assert (await http.post("/v1/cancel", headers={"Origin": "https://other.example"})).status_code == 403
        allowed = await http.post("/v1/cancel", headers={"Origin": "https://shop.example"})
        assert allowed.status_code == 204
        assert allowed.headers["access-control-allow-origin"] == "https://shop.example"


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_origins": ["*"]},
        {"allowed_origins": ["https://a.example/"]},
        {"secret": "s", "identify": str},
    ],
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(InvalidValue):
        create_app("test", **options)


def run(*arguments, **environment):
    command = [sys.executable, "-m", "guild", *arguments]
    return subprocess.run(
        command, cwd=PROJECT, env=os.environ | environment, capture_output=True, text=True, timeout=60
    )


def test_token_mints_what_the_gateway_verifies():
    minted = run("token", "--user", "alice", "--operator", GUILD_JWT_SECRET=SECRET)
    claims = jwt.decode(minted.stdout.strip(), SECRET, ["HS256"], options={"require": ["exp"]})
    assert (claims["sub"], claims["operator"]) == ("alice", True)


def test_token_takes_the_options_that_the_other_commands_share():
    minted = run("token", "test", "--user", "alice", "--url", "memory://", "--json", GUILD_JWT_SECRET=SECRET)
    assert jwt.decode(json.loads(minted.stdout)["token"], SECRET, ["HS256"])["sub"] == "alice"


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["token", "--user", "alice"], "GUILD_JWT_SECRET"),
        (["gateway", "test", "--url", "memory://", "--host", "0.0.0.0"], "GUILD_JWT_SECRET"),
        (["gateway", "test", "--url", "memory://", "--rate", "0"], "rate"),
    ],
)
def test_a_bad_call_names_its_remedy(arguments, remedy):
    refused = run(*arguments)
    assert refused.returncode == 2
    assert remedy in refused.stderr
