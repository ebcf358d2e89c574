from urllib.parse import quote

import pytest

from guild import Guild
from tests.support.gateways import serving


async def said(site, user, query=""):
    return [
        (each["kind"], each["text"]) for each in (await site.get(user, f"/v1/transcript{query}"))["entries"]
    ]


@pytest.mark.parametrize("thread", ["work", "a/b#c?d é%2F"])
async def test_a_thread_is_started_renamed_cleared_and_deleted(site, thread):
    query, path = f"?thread={quote(thread, safe='')}", f"/v1/threads/{quote(thread, safe='')}"
    await site.ask("alice", "main")
    await site.ask("alice", "**hello**", thread=thread)
    [listed] = await site.get("alice", "/v1/threads")
    assert (listed["id"], listed["title"]) == (thread, "**hello**")
    _, answer = (await site.get("alice", f"/v1/transcript{query}"))["entries"]
    assert (answer["html"], answer["ends_turn"]) == ("<p><strong>hello</strong></p>\n", True)
    assert [each["text"] for each in await site.get("alice", f"/v1/history{query}")] == ["**hello**"] * 2

    await site.call("alice", "PATCH", path, {"title": "Work"})
    await site.call("alice", "DELETE", f"/v1/transcript{query}")
    assert await said(site, "alice", query) == []
    assert [each["title"] for each in await site.get("alice", "/v1/threads")] == ["Work"]
    await site.call("alice", "DELETE", path)
    assert await site.get("alice", "/v1/threads") == []
    assert await said(site, "alice") == [("message", "main"), ("response", "main")]


async def test_a_transcript_has_what_is_open_and_events_continue_it(site, transport):
    async with site.ws("alice") as socket:
        first = await socket.command(content="hang Once", thread="t")
        await socket.until(kind="chunk")
        await site.say("alice", "confirm Sure?")
        await socket.until(kind="question", thread=None)
        view = await site.get("alice", "/v1/transcript?thread=t")
        turn = first["conversation_id"]
        assert (view["drafts"], view["turns"], view["questions"]) == ({turn: "Once"}, [turn], [])
        await socket.command(kind="cancel", thread="t")
    async with getattr(site, transport)("alice", view["cursor"]) as events:
        assert {"kind": "alert", "thread": "t"}.items() <= (await events.next()).items()
    assert [kind for kind, _ in await said(site, "alice", "?thread=t")] == ["message", "stopped", "alert"]
    assert len((await site.get("alice", "/v1/me"))["turns"]) == 1


async def test_a_socket_with_a_thread_keeps_to_it_and_hears_of_forgetting(site):
    async with site.ws("alice", "0&thread=t") as socket:
        await site.ask("alice", "main")
        await socket.socket.send('{"content": "mine"}')
        frames = await socket.until(kind="response")
        assert {(each["thread"], each["text"]) for each in frames if each["kind"] != "ok"} == {("t", "mine")}
        await site.call("alice", "DELETE", "/v1/history")
        await socket.until(kind="changed")


async def test_forgetting_with_a_thread_removes_no_more_than_that_thread(site):
    await site.ask("alice", "main")
    await site.ask("alice", "other", thread="t")
    assert (await site.call("alice", "DELETE", "/v1/history?thread=")).status_code == 422
    assert (await site.call("alice", "DELETE", "/v1/history?thread=t")).status_code == 204
    assert (await site.get("alice", "/v1/threads"), len(await said(site, "alice"))) == ([], 2)


async def test_one_thread_too_many_is_refused_with_the_remedy(desk_spec, redis_url):
    async with Guild.run(desk_spec({"max_threads": 1}), redis_url) as guild, serving(guild) as site:
        await site.say("alice", "hi", thread="a")
        problem = (await site.call("alice", "POST", "/v1/chat", {"content": "hi", "thread": "b"})).json()
        assert (problem["code"], "Delete one" in problem["detail"]) == ("too_many_threads", True)
