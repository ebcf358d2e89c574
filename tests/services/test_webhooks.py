import hmac
import json
import time
from base64 import b64decode, b64encode

import pytest

from guild.gateway.doors.signatures import signing_key, verify
from guild.gateway.problems import Rejected
from tests.services.shop import HOOK_SECRET, book, shop
from tests.support.gateways import serving
from tests.support.relay import Relay

SCHEMES = ("standard", "stripe", "github")
THEN = 1614265330

# The first two are the examples that the standard and GitHub publish. Stripe's own library made the third.
VECTORS = {
    "standard": (
        HOOK_SECRET,
        b'{"test": 2432232314}',
        {
            "webhook-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
            "webhook-timestamp": str(THEN),
            "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
        },
    ),
    "github": (
        "It's a Secret to Everybody",
        b"Hello, World!",
        {"x-hub-signature-256": "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"},
    ),
    "stripe": (
        "whsec_test_secret",
        b'{"id": "evt_1"}',
        {"stripe-signature": f"t={THEN},v1=db3b6658c903ae6ff08ff22c30341a882da5b4f7c8cf5cc245daf619d7007f07"},
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_providers_vectors(scheme):
    secret, body, headers = VECTORS[scheme]
    key = signing_key(scheme, secret)
    verify(scheme, key, headers, body, THEN + 299)
    wrong = [(key + b"x", headers, body, THEN), (key, headers, body + b" ", THEN)]
    for name, value in headers.items():
        wrong += [
            (key, headers | {name: bad}, body, THEN) for bad in ("", "é", "t=,v1=", value[:-2], "9" * 5000)
        ]
    if scheme != "github":
        wrong += [(key, headers, body, THEN + off) for off in (301, -301)]
    for arguments in wrong:
        with pytest.raises(Rejected) as caught:
            verify(scheme, *arguments)
        assert caught.value.problem.status == 401


@pytest.mark.parametrize(("scheme", "old"), [("standard", "v1,AAAA v1a,BBBB "), ("stripe", "v1=00,v0=11,")])
def test_one_good_signature_among_several_is_enough_but_only_of_version_1(scheme, old):
    secret, body, headers = VECTORS[scheme]
    key, name = signing_key(scheme, secret), list(headers)[-1]
    verify(scheme, key, headers | {name: old + headers[name]}, body, THEN)
    with pytest.raises(Rejected):
        verify(scheme, key, headers | {name: headers[name].replace("v1", "v0")}, body, THEN)


@pytest.fixture
def spec():
    hook = {"to": "order", "type": "Settled", "key": "data.order", "payload": "data", "when": "kind = 'paid'"}
    hooks = {scheme: hook | {"verify": scheme, "secret_env": "HOOK_SECRET"} for scheme in SCHEMES}
    return shop(webhooks=hooks | {"by_id": hooks["github"] | {"id": "id"}})


def deliver(site, scheme, delivery="e1", *, hook=None, age=0, secret=HOOK_SECRET, raw=None, **changes):
    event = {"id": delivery, "kind": "paid", "data": {"order": 7, "amount": 5}} | changes
    body, now = raw or json.dumps(event, indent="\t").encode(), int(time.time()) - age
    if scheme == "standard":
        mac = hmac.digest(b64decode(secret[6:]), f"{delivery}.{now}.".encode() + body, "sha256")
        headers = {"Webhook-Id": delivery, "Webhook-Timestamp": str(now)}
        headers["Webhook-Signature"] = f"v1,{b64encode(mac).decode()}"
    elif scheme == "stripe":
        mac = hmac.digest(secret.encode(), f"{now}.".encode() + body, "sha256")
        headers = {"Stripe-Signature": f"t={now},v1={mac.hex()}"}
    else:
        mac = hmac.digest(secret.encode(), body, "sha256")
        headers = {"X-Hub-Signature-256": f"sha256={mac.hex()}", "X-GitHub-Delivery": str(time.time_ns())}
    return site.http.post(f"/hooks/{hook or scheme}", content=body, headers=headers)


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_delivery_takes_effect_once(site, guild, scheme):
    first, again = await deliver(site, scheme, age=10), await deliver(site, scheme)
    assert (first.status_code, again.status_code, again.json()) == (202, 202, first.json())
    assert (await deliver(site, scheme, "e2")).status_code == 202
    assert (await deliver(site, scheme, "e3", kind="ping")).status_code == 204
    assert (await deliver(site, scheme, "e4", secret="whsec_AAAA")).status_code == 401
    assert (await deliver(site, scheme, secret="whsec_AAAA", raw=b"not JSON")).status_code == 401
    if scheme != "github":
        assert "timestamp" in (await deliver(site, scheme, "e5", age=400)).json()["detail"]
    assert (await book(guild, "7")).settled == [5, 5]


async def test_a_repeat_is_known_by_its_id_and_a_misfit_is_refused(site, guild):
    for attempt in range(2):
        assert (await deliver(site, "github", hook="by_id", attempt=attempt)).status_code == 202
    cases = [
        ({"raw": b"not JSON"}, "not JSON"),
        ({"data": {"amount": 1}}, "`key` finds no"),
        ({"data": {"order": [1, 2], "amount": 1}}, "`key` finds no"),
        ({"data": {"order": 7}}, "'amount' is a required property"),
        ({"id": None}, "`id` finds no"),
    ]
    for change, said in cases:
        response = await deliver(site, "github", hook="by_id", **change)
        assert (response.status_code, said in response.json()["detail"]) == (422, True), response.text
    assert (await deliver(site, "github", hook="other")).status_code == 404
    assert (await book(guild, "7")).settled == [5]


async def test_without_a_secret_nothing_is_accepted(site, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", "")
    for scheme in SCHEMES:
        assert (await deliver(site, scheme, secret="")).status_code == 503


async def test_only_signed_deliveries_count_against_the_rate(guild):
    async with serving(guild, limits={"rate": 0.001, "burst": 1}) as site:
        secrets = ("wrong", "wrong", HOOK_SECRET, HOOK_SECRET)
        assert [(await deliver(site, "github", secret=s)).status_code for s in secrets] == [
            401,
            401,
            202,
            429,
        ]


async def test_nothing_is_acknowledged_while_redis_is_away(guild, spec, redis_server):
    with Relay(redis_server) as relay:
        async with serving(spec, relay.url, limits={"ready_timeout": 0.2}) as site:
            relay.go_silent()
            assert (await deliver(site, "stripe")).status_code == 503
            assert "/v1/agents/{agent}/send/{type}" in (await site.http.get("/openapi.json")).json()["paths"]
            relay.resume()
    assert (await book(guild, "7")).settled == []
