"""The gateway among token issuers, load balancers, browsers and clients that retry."""

import json
import time
import tracemalloc

import httpx
import jwt
import pytest
from structlog.testing import capture_logs
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from guild import InvalidMessage
from guild.client.answers import check_answer
from guild.gateway import create_app
from guild.gateway.server import Server
from tests.support.gateways import SECRET, bearer, serving
from tests.support.ports import HOST
from tests.support.relay import Relay


async def test_a_token_is_told_why_it_is_refused_and_small_skew_is_accepted(site):
    now = int(time.time())

    async def offer(secret=SECRET, algorithm="HS256", **claims):
        token = jwt.encode({"sub": "alice", "exp": now + 600, **claims}, secret, algorithm)
        return await site.http.get("/v1/me", headers={"Authorization": f"Bearer {token}"})

    assert (await offer(iat=now + 30, nbf=now + 30)).status_code == 200
    for reason, response in {
        "audience": await offer(aud="shop"),
        "clock": await offer(nbf=now + 500),
        "expired": await offer(exp=now - 1),
        "`exp`": await offer(exp=None),
        "signature": await offer(SECRET[::-1], aud="shop"),
        "algorithm": await offer(algorithm="HS512"),
        "Subject": await offer(sub=7),
    }.items():
        assert response.status_code == 401
        assert reason in response.json()["detail"]


@pytest.mark.parametrize(("length", "warnings"), [(31, 1), (32, 0)])
def test_a_short_secret_gets_a_warning(desk_spec, length, warnings):
    with capture_logs() as logs:
        create_app(desk_spec(), "memory://", secret="s" * length)
    assert sum("secret" in line["event"] for line in logs) == warnings


async def test_a_key_with_another_body_is_refused_on_each_way_in(site):
    async def post(content, query=""):
        return await site.call(
            "alice", "POST", f"/v1/chat{query}", {"content": content}, {"Idempotency-Key": "k"}
        )

    receipt = (await post("Pay 5")).json()
    for query in ("", "?wait=true"):
        refused = await post("Pay 500", query)
        assert (refused.status_code, refused.json()["code"]) == (422, "key_reused")
    async with site.ws("alice") as frames:
        assert (await frames.command(content="Pay 500", idempotency_key="k"))["code"] == "key_reused"
        assert receipt.items() <= (await frames.command(content="Pay 5", idempotency_key="k")).items()
    assert (await post("Pay 5", "?wait=true")).json()["text"] == "Pay 5"
    assert [entry["text"] for entry in await site.get("alice", "/v1/history")] == ["Pay 5"] * 2


async def test_probes_may_use_head(site):
    for path in ("/", "/healthz", "/readyz"):
        assert (await site.http.head(path)).status_code == 200


def test_idle_connections_outlast_a_load_balancers_minute(desk_spec):
    server = Server(create_app(desk_spec(), "memory://", secret=SECRET), HOST, 0)
    with server._socket:
        assert server.config.timeout_keep_alive > 60


FORWARDED = {"X-Forwarded-Host": "shop.example", "X-Forwarded-Proto": "https"}
FOR = {"X-Forwarded-For": "192.0.2.1"}


@pytest.mark.parametrize(
    ("peer", "headers", "origin", "status"),
    [
        ("10.0.0.1", FORWARDED | FOR, "https://shop.example", 200),
        ("127.0.0.1", FORWARDED, "https://shop.example", 200),
        ("10.0.0.2", FORWARDED | FOR, "https://shop.example", 403),
        ("10.0.0.1", FORWARDED | FOR, "http://shop.example", 403),
        ("10.0.0.1", FORWARDED | FOR, "https://other.example", 403),
        ("10.0.0.1", FOR, "null", 403),
        ("10.0.0.2", {"Host": "shop.example:443"}, "https://shop.example", 200),
    ],
)
async def test_the_origin_check_believes_only_a_trusted_proxy(desk_spec, peer, headers, origin, status):
    app = ProxyHeadersMiddleware(create_app(desk_spec(), "memory://", identify=lambda _: "alice"), "10.0.0.1")
    transport = httpx.ASGITransport(app, client=(peer, 4000))
    async with httpx.AsyncClient(transport=transport, base_url="http://inside") as http:
        assert (await http.get("/about", headers=headers | {"Origin": origin})).status_code == status


async def event_source_error(site):
    headers = {"Accept": "text/event-stream", "Last-Event-ID": "1-0_0"}
    response = await site.call("alice", "GET", "/v1/events", headers=headers)
    assert (response.status_code, response.headers["content-type"][:17]) == (200, "text/event-stream")
    fields = dict(line.split(": ", 1) for line in response.text.strip().splitlines())
    frame = json.loads(fields["data"])
    assert (fields["id"], int(fields["retry"])) == ("1-0_0", 1000 * frame["retry_after"])
    return frame["code"]


async def test_an_event_source_is_asked_to_retry_in_an_outage_or_over_a_limit(guild, desk_spec, redis_server):
    async with serving(guild, limits={"max_sockets": 1, "burst": 2, "rate": 0.001}) as site, site.ws("alice"):
        assert await event_source_error(site) == "too_many_sockets"
        assert await event_source_error(site) == "rate_limited"
        assert (await site.http.get("/v1/events", headers={"Accept": "text/event-stream"})).status_code == 401
    with Relay(redis_server) as relay:
        relay.refuse()
        async with serving(desk_spec(), relay.url, limits={"ready_timeout": 0.2}) as site:
            assert await event_source_error(site) == "unavailable"


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


async def test_a_wide_wrong_chat_is_refused_without_describing_each_item(site, peak_memory):
    body = {"content": [1] * 100_000}
    assert (await site.http.post("/v1/chat", json=body, headers=bearer("alice"))).status_code == 422
    async with site.ws("alice") as frames:
        assert (await frames.command(**body))["status"] == 422
    assert peak_memory() < 20_000_000


def test_a_wide_wrong_answer_is_refused_without_describing_each_item(peak_memory):
    names = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    with pytest.raises(InvalidMessage, match="does not fit"):
        check_answer([*range(50_000), None], {"anyOf": [names, {"type": "null"}]})
    assert peak_memory() < 20_000_000
    check_answer(["a", "b"], names)
    with pytest.raises(InvalidMessage, match="non-unique"):
        check_answer(["a", "a"], names)
