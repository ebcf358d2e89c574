import asyncio
import logging
import time
from urllib.parse import quote

import jwt
import pytest
from fastapi import Depends
from websockets.exceptions import InvalidStatus

from guild.core.threads import thread_key
from guild.gateway import require_operator
from tests.support.gateways import SECRET, bearer, serving, token_for
from tests.support.relay import Relay
from tests.support.waiting import eventually


def bad_tokens():
    good = {"sub": "alice", "exp": time.time() + 600}
    return {
        "missing": None,
        "garbage": "not.a.token",
        "expired": jwt.encode(good | {"exp": time.time() - 5}, SECRET),
        "unsigned": jwt.encode(good, None, "none"),
        "wrongly signed": jwt.encode(good, SECRET[::-1]),
        "another algorithm": jwt.encode(good, SECRET, "HS512"),
        "no expiry": jwt.encode({"sub": "alice"}, SECRET),
        "odd expiry": jwt.encode(good | {"exp": []}, SECRET),
        "no subject": jwt.encode({"exp": good["exp"]}, SECRET),
        **{
            f"subject {sub!r:.9}": jwt.encode(good | {"sub": sub}, SECRET)
            for sub in ("", "default", "x" * 600, 7)
        },
    }


async def test_every_route_and_the_socket_refuse_every_bad_token(site):
    paths = (await site.http.get("/openapi.json")).json()["paths"]
    routes = [(method, path) for path in paths if path.startswith("/v1/") for method in paths[path]]
    assert len(routes) >= 9
    for name, token in bad_tokens().items():
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        for method, path in routes:
            response = await site.http.request(
                method, path + "?user=alice", headers=headers, json={"content": "hi", "value": 1}
            )
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), (
                name,
                path,
            )
        for options in ({"additional_headers": headers}, {"subprotocols": ["guild", f"bearer.{token}"]}):
            with pytest.raises(InvalidStatus, match="401"):
                await site.connect(**options)
    assert await site.get("alice", "/v1/history") == []


async def test_a_token_comes_by_subprotocol_never_by_url_and_stays_out_of_the_log(site, caplog):
    caplog.set_level(logging.DEBUG)
    token = token_for("alice")
    async with site.connect(subprotocols=["guild", f"bearer.{token}"]) as socket:
        assert socket.subprotocol == "guild"
        assert '"user_id":"alice"' in await socket.recv()
    query = f"?token={token}&access_token={token}"
    assert (await site.http.get(f"/v1/history{query}")).status_code == 401
    with pytest.raises(InvalidStatus, match="401"):
        await site.connect(f"/v1/ws{query}")
    clients = ("httpx", "httpcore", "websockets.client")
    assert not [
        each for each in caplog.records if token in each.getMessage() and not each.name.startswith(clients)
    ]


async def test_nothing_of_one_user_reaches_another(site, transport):
    as_alice = {"user": "alice", "user_id": "alice", "sub": "alice"}
    async with getattr(site, transport)("bob") as bobs, site.ws("alice") as alices:
        body, key = {"content": "note SECRET"}, {"Idempotency-Key": "same"}
        await site.call("alice", "POST", "/v1/chat?wait=true", body, key)
        await site.ask("alice", "stream SECRET")
        await site.say("alice", "confirm SECRET?")
        question = (await alices.until(kind="question"))[-1]["message"]

        for path in ("history", "questions"):
            assert await site.get("bob", f"/v1/{path}?user=alice&user_id=alice") == []
        assert await site.get("bob", "/v1/me?user=alice") == {
            "user_id": "bob",
            "operator": False,
            "turns": [],
        }
        answer = await site.call(
            "bob", "POST", f"/v1/questions/{question['id']}", {"value": True, **as_alice}
        )
        assert answer.status_code == 404
        async with site.ws("bob") as socket:
            answer = await socket.command(kind="answer", question_id=question["id"], value=True, **as_alice)
            assert answer["status"] == 404
            await socket.command(kind="cancel", **as_alice)
        for target in ("desk/alice", "sales/alice", "user_proxy/alice", "user_proxy", "backoffice"):
            response = await site.call(
                "bob", "POST", "/v1/chat?wait=true", {"content": "note", "target": target}
            )
            assert response.json()["code"] == "refused"
        same_key = await site.call("bob", "POST", "/v1/chat?wait=true", {"content": "note", **as_alice}, key)
        assert same_key.json()["text"] == "Noted: "

        seen = await bobs.until(text="Noted: ")
        async with getattr(site, transport)("bob", alices.ready["cursor"]) as borrowed:
            seen += [borrowed.ready, *await borrowed.until(text="Noted: ")]
        assert "SECRET" not in str(seen)

    await site.call("bob", "DELETE", "/v1/history?user=alice")
    assert await site.get("alice", "/v1/questions") == [question]
    assert len(await site.get("alice", "/v1/history")) == 5


async def test_a_history_read_that_is_cancelled_in_flight_leaves_nothing_for_the_next(guild, redis_server):
    users = ["alice", "bob"]
    for user in users:
        await guild.user(user).ask(f"I am {user}")

    with Relay(redis_server) as relay:
        async with serving(guild.id, relay.url) as site:
            client = site.app.state.gateway.access.guild
            # A server does not cancel a handler whose client has left, so this cancels the read itself,
            # after each number of turns of the loop, until one read gets to its end.
            for steps in range(10_000):
                read = asyncio.create_task(client.user("alice").history())
                for _ in range(steps):
                    await asyncio.sleep(0)
                cut_short = read.cancel()
                assert {entry["text"] for entry in await site.get("bob", "/v1/history")} == {"I am bob"}
                if not cut_short or steps == 60:
                    break

            relay.go_silent()
            held = asyncio.create_task(site.get("alice", "/v1/history"))
            await eventually(lambda: not site.app.state.gateway.access._probe.done())
            held.cancel()
            reads = asyncio.gather(*(site.get(user, "/v1/history") for user in users * 5))
            relay.resume()
            for user, history in zip(users * 5, await reads, strict=True):
                assert {entry["text"] for entry in history} == {f"I am {user}"}


async def test_only_an_operators_token_passes_require_operator(site):
    site.app.get("/everything", dependencies=[Depends(require_operator)])(lambda: "all")
    callers = [{}, bearer("alice"), bearer("alice", operator=True)]
    assert [(await site.http.get("/everything", headers=each)).status_code for each in callers] == [
        401,
        403,
        200,
    ]


async def test_no_route_or_socket_gives_one_user_anothers_thread(site, guild, transport):
    thread = guild.user("alice").thread("t")
    await thread.send("confirm SECRET?")
    await eventually(guild.user("alice").questions)
    before = [await site.get("alice", path) for path in ("/v1/threads", "/v1/transcript?thread=t")]
    paths = (await site.http.get("/openapi.json")).json()["paths"]
    routes = [
        (method, path)
        for path in paths
        for method, about in paths[path].items()
        if path.startswith("/v1/threads")
        or "thread" in [each["name"] for each in about.get("parameters", ())]
    ]
    routes.remove(("get", "/v1/events"))
    assert len(routes) >= 11

    seen = []
    for name in ("t", thread_key("alice", "t"), "../alice/t"):
        written = quote(name, safe="")
        for method, path in routes:
            address = f"{path.replace('{id}', written)}?thread={written}&user=alice"
            response = await site.call("bob", method, address, {"content": "note", "title": "Mine"})
            seen.append(response.raise_for_status().text)
        async with getattr(site, transport)("bob", "0") as events, site.ws("bob") as socket:
            await socket.command(kind="cancel", thread=name, user_id="alice")
            await socket.command(content=f"end of {name}", thread=name, user_id="alice")
            seen += [events.ready, *await events.until(kind="response", text=f"end of {name}")]
    assert "SECRET" not in str(seen)
    assert [await site.get("alice", path) for path in ("/v1/threads", "/v1/transcript?thread=t")] == before

    as_thread = await site.call(thread_key("alice", "t")[:-1], "GET", "/v1/transcript")
    assert as_thread.json()["entries"] == []
    token = jwt.encode({"sub": thread_key("alice", "t"), "exp": time.time() + 600}, SECRET)
    refused = await site.http.get("/v1/transcript", headers={"Authorization": f"Bearer {token}"})
    assert refused.status_code == 401


async def test_a_request_that_expects_another_user_does_nothing(site, guild):
    await site.ask("bob", "hello")
    refused = await site.call("bob", "DELETE", "/v1/history", headers={"Guild-User": "alice"})
    assert (refused.status_code, refused.json()["code"]) == (409, "other_user")
    assert len(await guild.user("bob").history()) == 2
    assert (await site.call("zoë", "GET", "/v1/me", headers={"Guild-User": quote("zoë")})).status_code == 200
