from types import SimpleNamespace
from unittest.mock import AsyncMock
from urllib.parse import urlsplit

import jwt
from playwright.async_api import expect

from guild.gateway.problems import unavailable
from tests.support.chat_page import PATIENCE, connected, say, sign_in
from tests.support.gateways import SECRET, serving, token_for
from tests.support.prefix_proxy import prefix_proxy
from tests.support.relay import Relay
from tests.support.waiting import eventually

NOTE = {"name": "private.txt", "mimeType": "text/plain", "buffer": b"private"}


def relay_to(site):
    url = urlsplit(site.url)
    return Relay(SimpleNamespace(url=site.url, address=url.netloc, host=url.hostname, port=url.port))


async def let_time_pass(page, until):
    async def happened():
        await page.clock.run_for(5000)
        return await until.is_visible()

    await eventually(happened, PATIENCE)


async def test_a_stalled_connection_is_noticed_and_what_was_typed_arrives_once(browser, site, guild):
    with relay_to(site) as relay:
        page = await sign_in(browser, relay.url, token_for("alice"), clock=True)
        relay.go_silent()
        await say(page, "note once")
        await say(page, "note never")
        await expect(page.get_by_role("article")).to_have_text(["note once", "note never"])
        await guild.user("alice").ask("meanwhile")
        await let_time_pass(page, page.get_by_text("Reconnecting…"))
        await let_time_pass(page, page.get_by_text("Not sent yet").first)
        await page.get_by_role("button", name="Take back").last.click()
        await expect(page.get_by_label("Message")).to_have_value("note never")

        relay.resume()
        await expect(page.locator(".note")).to_have_count(0)
        said = ["meanwhile", "meanwhile", "note once", "Noted: once"]
        await expect(page.get_by_role("article")).to_have_text(said)
        await guild.wait_idle()
        assert [entry.text for entry in await guild.user("alice").transcript()] == said


async def test_a_message_that_is_not_sent_yet_outlives_a_reload(browser, site, monkeypatch):
    page = await sign_in(browser, site.url, token_for("alice"))
    with monkeypatch.context() as patch:
        patch.setattr("guild.gateway.caller.Caller.send", AsyncMock(side_effect=unavailable()))
        await say(page, "note later")
        await page.reload()
        await expect(page.get_by_role("log")).to_contain_text("note laterNot sent yet.")
    await expect(page.get_by_role("article")).to_have_text(["note later", "Noted: later"])


async def test_a_draft_waits_for_its_user_and_for_nobody_else(browser, site, guild):
    page = await sign_in(browser, site.url, token_for("alice"))

    async def expire_and_sign_in_as(user):
        # The socket lasts as long as the token that opened it, but a renamed thread makes it start again.
        stale = jwt.encode({"sub": "alice", "exp": 1}, SECRET)
        await page.evaluate("token => sessionStorage.setItem('guild:/', token)", stale)
        await site.call("alice", "PATCH", "/v1/threads/t", {"title": "private"})
        await expect(page.get_by_role("alert")).to_have_text("The token has expired. Get a new one.")
        await expect(page.get_by_role("log")).to_be_hidden()
        await page.unroute("**/v1/chat")
        await say(page, token_for(user))
        await expect(page.locator("#who")).to_have_text(user)
        await connected(page)

    await page.locator("#files").set_input_files(NOTE)
    await page.get_by_label("Message").fill("private draft")
    await expire_and_sign_in_as("alice")
    await expect(page.get_by_label("Message")).to_have_value("private draft")
    await expect(page.locator("#attached")).to_contain_text("private.txt")

    await page.route("**/v1/chat", lambda route: route.abort())
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("Not sent yet")).to_be_visible()
    await page.locator("#files").set_input_files(NOTE)
    await page.get_by_label("Message").fill("private draft")
    await expire_and_sign_in_as("bob")
    await expect(page.get_by_label("Message")).to_have_value("")
    await say(page, "hello")
    await expect(page.get_by_role("article")).to_have_text(["hello", "hello"])
    assert "private" not in await page.content() + await page.evaluate("JSON.stringify(sessionStorage)")
    assert [entry.text for entry in await guild.user("bob").transcript()] == ["hello", "hello"]


async def test_a_refused_token_and_one_tab_too_many_are_explained(browser, guild):
    async with serving(guild, limits={"max_sockets": 1}) as site:
        first = await sign_in(browser, site.url, token_for("alice"))
        page = await browser.open(site.url)
        await page.get_by_label("Token").fill("what is a tökën?")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("That is not a token.")
        await say(page, f"Bearer {token_for('alice')}")
        await expect(page.get_by_role("alert")).to_contain_text("Too many of your tabs")
        await first.close()
        await connected(page)
        await expect(page.get_by_role("alert")).to_have_count(0)


async def test_behind_a_proxy_under_a_prefix_and_a_cookie_that_changes(browser, guild):
    async with (
        serving(guild, identify=lambda connection: connection.cookies.get("name", "carol")) as site,
        prefix_proxy(site.url, "/help/desk") as address,
        prefix_proxy(site.url, "/plain", websockets=False) as plain,
    ):
        page = await browser.open(address)
        await connected(page)
        await page.get_by_role("button", name="New chat").click()
        await expect(page.get_by_role("heading", name="New chat")).to_be_visible()
        await say(page, "confirm Sure?")
        await page.get_by_role("button", name="Yes").click()
        await page.reload()
        await connected(page)
        await expect(page.get_by_role("article")).to_have_text(["confirm Sure?", "You said True"])
        assert [url for url in browser.requests if "/help/desk/" not in url] == []

        await page.context.add_cookies([{"name": "name", "value": "dave", "url": address}])
        await say(page, "meant for carol's chat")
        await expect(page.locator("#who")).to_have_text("dave")
        await expect(page.get_by_text("Nothing has been said yet")).to_be_visible()
        assert await guild.user("dave").threads() == []

        await page.goto(plain)
        await expect(page.get_by_role("alert")).to_contain_text("no WebSocket reaches it")
