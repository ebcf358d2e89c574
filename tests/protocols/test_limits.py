"""The gateway's limits hold at every door."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from guild import Guild
from tests.protocols.desk import Desk
from tests.support.gateways import PATIENCE, bearer, serving
from tests.support.guilds import spec_of
from tests.support.ports import HOST
from tests.support.waiting import eventually

ACCEPT = {"Accept": "application/json, text/event-stream"}


def rpc(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def mcp(text, version="2026-07-28"):
    meta = {
        "io.modelcontextprotocol/protocolVersion": version,
        "io.modelcontextprotocol/clientCapabilities": {},
        "progressToken": 1,
    }
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": "tools/call", "Mcp-Name": "desk_work"}
    return (
        "/mcp",
        headers,
        rpc("tools/call", {"name": "desk_work", "arguments": {"text": text}, "_meta": meta}),
    )


def earlier_mcp(text):
    return mcp(text, "2025-11-25")


def a2a(text):
    message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
    return "/a2a/", {"A2A-Version": "1.0"}, rpc("SendStreamingMessage", {"message": message})


def ag_ui(text):
    return (
        "/agui",
        {},
        {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": text}]},
    )


@pytest.fixture(params=[mcp, earlier_mcp, a2a, ag_ui])
def door(request):
    """Gives the path, headers and body of a call that streams."""
    return request.param


async def call(site, door, text, user="alice", **more):
    path, headers, body = door(text)
    return await site.call(user, "POST", path, body | more, headers | ACCEPT)


@asynccontextmanager
async def streaming(site, door, text, **claims):
    path, headers, body = door(text)
    async with site.http.stream(
        "POST", path, json=body, headers=headers | ACCEPT | bearer("alice", **claims)
    ) as reply:
        yield reply.raise_for_status()


@pytest.mark.parametrize("limits", [{"max_body_bytes": 10_000, "rate": 0.001, "burst": 5, "max_sockets": 1}])
async def test_size_rate_and_sockets(gateways, door):
    site = gateways.site
    assert (await call(site, door, "x" * 10_000)).status_code == 413
    assert "too many JSON values" in (await call(site, door, "hi", more=[0] * 1500)).json()["detail"]
    assert (await call(site, door, "," * 1500)).status_code == 200
    await eventually(lambda: not site.open_sockets, PATIENCE)
    async with streaming(site, door, "trip gate"):
        assert (await call(site, door, "second")).json()["code"] == "too_many_sockets"
    await eventually(lambda: not site.open_sockets, PATIENCE)
    assert (await site.call("alice", "GET", "/v1/me")).status_code == 200
    limited = await call(site, door, "sixth")
    assert (limited.status_code, limited.json()["code"]) == (429, "rate_limited")
    assert (await call(site, door, "hi", "bob")).status_code == 200


async def test_streams_end_with_their_token_and_the_work_goes_on(gateways):
    async def read_to_the_end(door):
        async with streaming(gateways.site, door, f"trip {door.__name__}", ttl=2) as reply:
            await reply.aread()

    for door in (mcp, a2a, ag_ui):  # A door's first request imports its SDK, which a token may not outlast.
        await call(gateways.site, door, "hi", "bob")
    await asyncio.gather(*map(read_to_the_end, (mcp, a2a, ag_ui)))
    await eventually(lambda: len(Desk.gates) == 3, PATIENCE)
    assert not Desk.stopped


@pytest.mark.parametrize("limits", [{"slow_client_timeout": 0.2}])
async def test_a_client_that_stops_reading_is_dropped(gateways, door):
    path, headers, body = door("flood")
    content = json.dumps(body)
    headers |= ACCEPT | bearer("alice") | {"Host": HOST, "Content-Type": "application/json"}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    reader, writer = await asyncio.open_connection(HOST, gateways.port)
    writer.write("\r\n".join([*lines, f"Content-Length: {len(content)}", "", content]).encode())
    assert b"200" in await reader.readline()
    await eventually(lambda: not gateways.site.open_sockets, PATIENCE)
    writer.transport.abort()


async def test_malformed_requests_are_no_fault_of_the_gateway(gateways, door):
    path, headers, body = door("hi")
    odd = None, 5, "", [], {}, "\ud800", "x" * 1000
    bodies = ["", "{", "[" * 5000, "[]", "null", *(json.dumps(each) for each in variants(body, odd))]
    headers |= ACCEPT | bearer("alice") | {"Content-Type": "application/json"}
    for content in bodies:
        reply = await gateways.site.http.post(path, content=content, headers=headers)
        assert reply.status_code < 500 and "-32603" not in reply.text, content[:300]
    assert (await gateways.site.http.get(path, headers=headers)).status_code == 405


def variants(value, odd):
    """The value with each of its parts in turn replaced by each odd one."""
    if isinstance(value, dict):
        for key in value.keys() - {"_meta"}:
            yield from (value | {key: each} for each in (*odd, *variants(value[key], odd)))
    elif isinstance(value, list):
        yield from ([each] for each in (*odd, *variants(value[0], odd)))


async def test_the_doors_are_shut_unless_the_guild_file_opens_them(redis_url):
    async with Guild.run(spec_of(desk=Desk), redis_url) as guild, serving(guild) as site:
        for door in (mcp, a2a, ag_ui):
            assert "shut" in (await call(site, door, "hi")).json()["detail"]
        assert (await site.http.get("/.well-known/agent-card.json")).status_code == 404
