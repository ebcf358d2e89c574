import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from guild import InvalidValue
from guild.gateway import create_app
from tests.support.gateways import PATIENCE, SECRET, bearer, serving
from tests.support.ports import HOST
from tests.support.waiting import eventually

KEYS = {
    "old": (rsa.generate_private_key(65537, 2048), "RS256"),
    "new": (ec.generate_private_key(ec.SECP256R1()), "ES256"),
    "shared": (SECRET[::-1], "HS256"),
}


class IdentityProvider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), Keys)
        self.published, self.fetches, self.broken, self.ahead = ["old", "shared"], 0, False, 0
        self.may_answer = threading.Event()
        self.may_answer.set()


class Keys(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += 1
        self.server.may_answer.wait(PATIENCE)
        keys = []
        for name in self.server.published:
            key, algorithm = KEYS[name]
            public = key if isinstance(key, str) else key.public_key()
            keys.append(jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True) | {"kid": name})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"<html>" if self.server.broken else json.dumps({"keys": keys}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(monkeypatch):
    """The gateway's clock for keys is `provider.ahead` seconds ahead, and otherwise stands still."""
    with IdentityProvider() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("GUILD_JWKS_URL", f"http://{HOST}:{server.server_port}/keys")
        monkeypatch.setenv("GUILD_JWT_ISSUER", "https://id.example")
        monkeypatch.setenv("GUILD_JWT_AUDIENCE", "shop")
        monkeypatch.setattr("guild.gateway.jwks.monotonic", lambda: server.ahead)
        monkeypatch.setattr("guild.gateway.jwks._FETCH_TIMEOUT", PATIENCE)
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture
async def site(provider, guild):
    async with serving(guild, secret=None) as served:
        yield served


def signed(name="old", *, key=None, algorithm=None, kid=None, **changes):
    claims = {"sub": "alice", "exp": time.time() + 600, "iss": "https://id.example", "aud": "shop"} | changes
    claims = {claim: value for claim, value in claims.items() if value is not None}
    key = None if algorithm == "none" else key or KEYS[name][0]
    token = jwt.encode(claims, key, algorithm or KEYS[name][1], {"kid": name if kid is None else kid})
    return {"Authorization": f"Bearer {token}"}


async def status(site, headers):
    return (await site.http.get("/v1/me", headers=headers)).status_code


async def test_users_and_services_sign_in_and_the_secret_still_works_beside_the_provider(provider, guild):
    async with serving(guild) as site:
        assert await status(site, signed(scope="openid profile")) == await status(site, bearer("bob")) == 200
        assert await status(site, signed("shared")) == 401
        for scope in ("openid agent:order", ["agent:order"]):
            response = await site.http.post("/v1/agents/order/ask/Status", headers=signed(scope=scope))
            assert response.status_code == 200
    assert provider.fetches == 1


async def test_a_bad_token_is_told_why(site):
    cases = [
        (signed(aud="other"), "audience"),
        (signed(aud=None), "audience"),
        (signed(iss="https://id.exam"), "issuer"),
        (signed(iss=None), "issuer"),
        (signed(exp=time.time() - 5), "expired"),
        (signed(algorithm="none"), "algorithm"),
        (signed(algorithm="RS512"), "algorithm"),
        (signed(algorithm="HS256", key=SECRET), "algorithm"),
        (signed("new", kid="old"), "algorithm"),
        (signed(key=rsa.generate_private_key(65537, 2048)), "signature"),
        (signed("shared"), "names none"),
        (signed(kid=""), "names none"),
        (bearer("alice"), "names none"),
        ({"Authorization": "Bearer a.b.c"}, "malformed"),
    ]
    for headers, said in cases:
        response = await site.http.get("/v1/me", headers=headers)
        assert (response.status_code, said in response.text) == (401, True), (said, response.text)


async def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(site, provider):
    assert await status(site, signed()) == 200
    provider.published = ["old", "new"]
    assert await status(site, signed("new")) == 200
    provider.published, provider.ahead = ["new"], 301
    assert (await status(site, signed()), await status(site, signed("new"))) == (401, 200)


async def test_unknown_keys_cause_few_fetches(site, provider):
    assert {await status(site, signed("new", kid=str(number))) for number in range(30)} == {401}
    assert (await status(site, signed()), provider.fetches) == (200, 3)
    provider.published, provider.ahead = ["new"], 11
    assert await status(site, signed("new")) == 200


async def test_a_slow_provider_holds_up_only_those_who_need_it(site, provider):
    assert await status(site, signed()) == 200
    provider.published = ["old", "new"]
    provider.may_answer.clear()
    waiting = asyncio.gather(*(status(site, signed("new")) for _ in range(5)))
    await eventually(lambda: provider.fetches == 2, PATIENCE)
    assert (await status(site, signed()), waiting.done()) == (200, False)
    provider.may_answer.set()
    assert (await waiting, provider.fetches) == ([200] * 5, 2)


async def test_keys_outlast_an_outage_for_an_hour(site, provider):
    assert await status(site, signed()) == 200
    provider.broken, provider.ahead = True, 3000
    assert (await status(site, signed()), await status(site, signed("new"))) == (200, 503)
    provider.ahead = 3601
    assert await status(site, signed()) == 503
    provider.broken, provider.ahead = False, 3700
    assert await status(site, signed()) == 200


def test_a_provider_needs_an_audience(provider, monkeypatch):
    monkeypatch.delenv("GUILD_JWT_AUDIENCE")
    with pytest.raises(InvalidValue, match="Set GUILD_JWT_AUDIENCE too"):
        create_app("shop", "memory://")
