import asyncio
import json

import jwt
import pytest
from jsonschema import Draft202012Validator

from guild import InvalidValue, SendUncertain
from guild.gateway import Identity, mint_token
from tests.services.shop import Line, Place, book, service, waiting_conversation
from tests.support.gateways import PATIENCE, SECRET, bearer, serving
from tests.support.processes import run_guild
from tests.support.waiting import eventually


def post(site, path, body=None, key=None, caller=None):
    headers = (caller or service()) | ({"Idempotency-Key": key} if key else {})
    return site.http.post(path if path[0] == "/" else f"/v1/agents/order/{path}", json=body, headers=headers)


def outcome(response):
    return response.status_code, response.json()["code"]


async def test_send_ask_and_publish(site, guild):
    lines = [{"sku": "é", "unitCount": 2}]
    sent = await post(site, "send/Place?key=a/b%20c", {"n": 2**70, "lines": lines, "due": "2030-01-02"})
    assert (sent.status_code, set(sent.json())) == (202, {"message_id", "conversation_id"})
    published = await post(site, "/v1/topics/fees.paid/Settled?source=a/b%20c", {"amount": 5})
    assert published.status_code == 202
    expected = await book(guild, "a/b c")
    assert expected.placed == [Place(n=2**70, lines=[Line(sku="é", unitCount=2)], due="2030-01-02")]
    assert expected.settled == [5]

    status = await post(site, "ask/Status?key=a/b%20c")
    assert (status.headers["guild-type"], status.json()) == ("Book", expected.model_dump(mode="json"))
    for what, answer in {"text": "héllo", "nothing": None, "count": 3}.items():
        assert (await post(site, "ask/Do", {"what": what})).json() == answer


async def test_each_outcome_has_its_own_status_and_says_why(site, guild):
    async def waiting(path, body, key):
        asking = asyncio.create_task(post(site, f"{path}?key={key}", body))
        return asking, await eventually(lambda: waiting_conversation(guild, key), PATIENCE)

    late = asyncio.create_task(post(site, "ask/Do?key=late&timeout=1", {"what": "wait"}))
    refused, failed = [await post(site, "ask/Do", {"what": what}) for what in ("refuse", "fail")]
    assert (*outcome(refused), refused.json()["detail"]) == (422, "refused", "Sold out")
    assert (*outcome(failed), failed.json()["error_type"]) == (502, "agent_failed", "KeyError")
    assert "shelf" in failed.json()["detail"]

    held, conversation = await waiting("ask/Hold", {}, "held")
    assert outcome(await post(site, "ask/Hold?key=held")) == (423, "busy")
    await guild.cancel(conversation)
    assert outcome(await held) == (409, "cancelled")

    older, _ = await waiting("ask/Latest", {"wait": True}, "latest")
    assert (await post(site, "ask/Latest?key=latest", {"wait": False})).status_code == 200
    assert outcome(await older) == (410, "superseded")
    assert outcome(await late) == (504, "timeout")


async def test_bad_input_is_refused_at_the_door(site, guild):
    many = [{"sku": "a"}] * 1000
    cases = [
        ("send/Place", {"n": "one"}, 422, "n: 'one' is not of type 'integer'"),
        ("send/Place", {}, 422, "'n' is a required property"),
        ("send/Place", [], 422, "not of type 'object'"),
        ("send/Place", {"n": 1, "due": "soon"}, 422, "due"),
        ("send/Place", {"n": 1, "lines": [*many, {"sku": "1"}]}, 422, "lines.1000.sku"),
        ("send/Place?key=", {"n": 1}, 422, "key"),
        (f"send/Place?key={'k' * 600}", {"n": 1}, 422, "max_key_length"),
        ("send/Plcae", {}, 404, "Did you mean 'Place'"),
        ("send/Do", {"what": ""}, 404, "Use /ask/Do"),
        ("ask/Place", {"n": 1}, 404, "Use /send/Place"),
        ("ask/Do", {"what": "SHOUT"}, 422, "lower your voice"),
        ("ask/Do?timeout=nan", {"what": ""}, 422, "timeout"),
        ("/v1/topics/fees.paid/Settled", {"amount": None}, 422, "amount"),
        ("/v1/topics/fees.a b/Settled", {}, 422, "not a valid topic"),
        ("send/Place", {"n": 1, "note": "x" * 3_000_000}, 413, "too large"),
    ]
    for path, body, status, said in cases:
        response = await post(site, path, body)
        assert (response.status_code, said in response.json()["detail"]) == (status, True), response.text
    for raw in (b"{", b"\xff", b'{"n": 1, "x": NaN}', b'{"n": 1, "x": "\\ud800"}', b"[" * 100_000):
        response = await site.http.post("/v1/agents/order/send/Place", content=raw, headers=service())
        assert outcome(response) == (422, "invalid"), raw[:20]
    assert (await book(guild)).placed == []
    assert await guild.dead_letters() == []


async def test_a_repeat_takes_effect_once_and_keys_belong_to_their_service(site, guild):
    calls = {"send/Place": "n", "/v1/topics/fees.paid/Settled": "amount"}
    for path, field in calls.items():
        first, again = [await post(site, path, {field: 1}, "k") for _ in range(2)]
        assert (again.status_code, again.json()) == (202, first.json())
        assert outcome(await post(site, path, {field: 2}, "k")) == (422, "key_reused")
        assert (await post(site, path, {field: 3}, "k", service(name="other"))).status_code == 202
    stored = await book(guild)
    assert ([each.n for each in stored.placed], stored.settled) == ([1, 3], [1, 3])

    answers = await asyncio.gather(*(post(site, "ask/Do", {"what": ""}, "k") for _ in range(3)))
    assert [each.json() for each in answers] == [1, 1, 1]
    assert (await post(site, "ask/Do", {"what": ""}, "k", service(name="other"))).json() == 2
    assert outcome(await post(site, "ask/Do", {"what": "text"}, "k")) == (422, "key_reused")


async def test_an_uncertain_send_names_a_key_that_the_caller_can_use(site, guild, monkeypatch):
    writer = site.app.state.gateway.access.guild._connection.writer

    def lose_the_reply(effect, identity):
        raise SendUncertain("No reply.", identity.resend_key("0" * 16, 1))

    with monkeypatch.context() as patch:
        patch.setattr(writer, "submit", lose_the_reply)
        assert (await post(site, "send/Place", {"n": 1}, "mine")).json()["idempotency_key"] == "mine"
        key = (await post(site, "send/Place", {"n": 1})).json()["idempotency_key"]
    await post(site, "send/Place", {"n": 1}, key)
    await guild.send("order", Place(n=1), idempotency_key=key)
    assert len((await book(guild)).placed) == 1


async def test_a_caller_that_hangs_up_leaves_no_ask_open(site, guild):
    asks = site.app.state.gateway.access.guild._connection.listener.asks
    asking = asyncio.create_task(post(site, "ask/Do?timeout=3000", {"what": "wait"}))
    await eventually(lambda: asks, PATIENCE)
    asking.cancel()
    await eventually(lambda: not asks, PATIENCE)


async def test_scopes(site):
    cases = [
        ("agent:order", "/v1/agents/order/ask/Status", 200),
        ("agent:or*", "/v1/agents/order/ask/Status", 200),
        ("agent:or", "/v1/agents/order/ask/Status", 403),
        ("topic:*", "/v1/agents/order/ask/Status", 403),
        ("agent:order", "/v1/agents/ordre/ask/Status", 403),
        ("agent:*", "/v1/agents/ordre/ask/Status", 404),
        ("agent:*", "/v1/agents/user_proxy/ask/UserMessage", 403),
        ("agent:user_proxy", "/v1/agents/user_proxy/ask/Unknown", 404),
        ("agent:*", "/v1/topics/fees.due/Note", 403),
        ("topic:fees.*", "/v1/topics/fees.due/Note", 202),
        ("topic:fees.*", "/v1/topics/feesXdue/Note", 403),
    ]
    for scope, path, status in cases:
        response = await post(site, path, caller=service(scope))
        assert response.status_code == status, (scope, path, response.text)
        assert "'order'" not in response.text


async def test_a_service_has_a_rate_apart_from_the_user_of_its_name(guild):
    async with serving(guild, limits={"rate": 0.001, "burst": 2}) as site:
        assert [(await post(site, "ask/Status")).status_code for _ in range(3)] == [200, 200, 429]
        assert (await site.http.get("/v1/me", headers=bearer("till"))).status_code == 200


async def test_the_door_is_shut_in_development_and_a_host_can_open_it(guild):
    async with serving(guild, secret=None) as site:
        response = await post(site, "ask/Status?user=alice")
        assert (response.status_code, "GUILD_JWT_SECRET" in response.text) == (401, True)
    async with serving(guild, identify=lambda _: Identity("till", scopes=("agent:order",))) as site:
        assert (await post(site, "ask/Status")).status_code == 200


async def test_the_description_types_each_message_and_answer(site):
    document = (await site.http.get("/openapi.json")).json()

    def fits(part, value):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        return Draft202012Validator(schema).is_valid(value)

    place = document["paths"]["/v1/agents/order/send/Place"]["post"]
    assert place["description"] == "Takes an order."
    assert {each["name"] for each in place["parameters"]} == {"key", "idempotency-key"}
    assert fits(place["requestBody"], {"n": 1})
    assert not fits(place["requestBody"], {"n": 1, "lines": [{}]})
    answer = document["paths"]["/v1/agents/order/ask/Status"]["post"]["responses"]["200"]
    assert fits(answer, {"settled": [1]})
    assert not fits(answer, {"placed": [{"n": 1, "due": 7}]})
    assert not fits(document["paths"]["/v1/topics/fees.paid/Settled"]["post"]["requestBody"], {})
    answer = document["paths"]["/v1/agents/order/ask/Do"]["post"]["responses"]["200"]
    assert [fits(answer, each) for each in ("a", 1, None, {})] == [True, True, True, False]
    assert "user_proxy" not in json.dumps(document)


async def test_schemathesis_finds_no_5xx_with_a_services_token(site, tmp_path):
    paths = r"/(Place|Settled|Status|\{type\}|hooks/\{name\})$"  # The other asks wait, or fail on purpose.
    report = await site.fuzz(service("agent:*", "topic:*"), tmp_path, "--include-path-regex", paths)
    assert "Tested: 9" in report, report


def test_the_token_command():
    def token(*arguments):
        return run_guild("token", *arguments, env={"GUILD_JWT_SECRET": SECRET})

    made = token("--service", "till", "--allow", "agent:order", "--allow", "topic:fees.*")
    claims = jwt.decode(made.stdout.strip(), SECRET, ["HS256"])
    assert (claims["sub"], claims["scope"]) == ("till", "agent:order topic:fees.*")
    refused = token("--service", "till")
    assert (refused.returncode > 0, "--allow agent:order" in refused.stderr) == (True, True)


@pytest.mark.parametrize(
    "options",
    [{"allow": ["order"]}, {"allow": ["agent:a agent:b"]}, {"allow": ["agent:a"], "operator": True}],
)
def test_a_token_that_makes_no_sense_is_not_made(options):
    with pytest.raises(InvalidValue, match=r"not a scope|not both"):
        mint_token("till", secret=SECRET, **options)
