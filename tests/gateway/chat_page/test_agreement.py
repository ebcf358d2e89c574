"""A live tab, a second one and a reloaded one show the same."""

from playwright.async_api import expect

from guild.streams.keys import Keys
from tests.support.chat_page import all_agree, confirm, connected, say, shown, sign_in
from tests.support.gateways import token_for


async def test_streams_queues_stops_failures_and_answers_look_the_same_in_every_tab(browser, site, guild):
    live = await sign_in(browser, site.url, token_for("alice"))
    await say(live, "hang Once upon")
    await expect(live.locator(".draft")).to_have_text("Onceupon")
    second = await sign_in(browser, site.url, token_for("alice"))
    await say(live, "behind it")
    await expect(live.locator(".note")).to_have_text("Queued behind your earlier message.")
    await all_agree(live, second)

    await live.get_by_role("button", name="Stop").click()
    await expect(live.locator(".alert")).to_have_count(2)
    await expect(live.get_by_label("Unfinished answer")).to_have_text("Onceupon")
    await say(live, "confirm Sure?")
    await expect(live.locator("#asking")).to_contain_text("New messages wait for it.")
    await say(live, "yes")
    await expect(live.locator(".note")).to_have_text("Queued until you have answered the question.")
    await all_agree(live, second)

    await second.get_by_role("button", name="No", exact=True).click()
    await expect(live.get_by_label("Answered")).to_have_text("Sure?You answered: No")
    await expect(live.locator(".assistant").last).to_have_text("yes")
    await second.goto("about:blank")
    await say(live, "fail")
    await expect(live.locator(".alert.error")).to_be_visible()
    for number in range(8):
        await guild.user("alice").ask(f"tool **{number}**")
    await expect(live.locator(".assistant strong")).to_have_count(8)
    await second.goto(site.url)
    await all_agree(live, second)
    await expect(second.get_by_role("button", name="Stop")).to_be_hidden()


async def test_threads_run_side_by_side_and_every_tab_follows_their_changes(browser, site):
    live, second = [await sign_in(browser, site.url, token_for("alice")) for _ in range(2)]
    await say(live, "hang busy")
    await live.keyboard.insert_text("half a thought")
    await live.get_by_role("button", name="New chat").click()
    await expect(live.get_by_text("Nothing has been said yet")).to_be_visible()
    await say(live, "confirm <b>Sure</b>?")
    links = second.get_by_role("navigation").get_by_role("link")
    await expect(links).to_contain_text(["Main chat", "confirm <b>Sure</b>?"])
    await expect(links.last.get_by_label("Needs your answer")).to_be_visible()
    assert [text for _, text in await shown(second)] == ["hang busy", "busy"]

    await links.last.click()
    await second.get_by_role("button", name="Yes").click()
    await expect(live.get_by_role("log")).to_contain_text("You said True")
    await all_agree(live, second)
    await live.get_by_role("button", name="Rename").click()
    await say(live, "Plans")
    await expect(second.get_by_role("heading", name="Plans")).to_be_visible()
    await confirm(live, "Clear")
    await expect(second.get_by_text("Nothing has been said yet")).to_be_visible()

    await confirm(live, "Delete")
    await expect(links).to_contain_text(["Main chat", "New chat"])
    await expect(live.locator(".draft")).to_have_text("busy")
    await expect(live.get_by_label("Message")).to_have_value("half a thought")


async def test_forgetting_empties_every_tab_even_when_the_events_have_expired(
    browser, site, guild, redis_server
):
    await site.ask("alice", "private")
    await site.ask("alice", "private too", thread="t")
    with redis_server.client() as client:
        assert client.delete(Keys(guild.id).events("alice")) == 1
    live, second = [await sign_in(browser, site.url, token_for("alice")) for _ in range(2)]
    await expect(second.get_by_role("article")).to_have_count(2)

    async with live.expect_event("load"):
        await confirm(live, "Forget me")
    await connected(live)
    for page in (live, second):
        await expect(page.get_by_text("Nothing has been said yet")).to_be_visible()
        await expect(page.get_by_text("private")).to_have_count(0)
    await say(live, "hello again")
    await expect(live.locator(".assistant")).to_have_text("hello again")
    await all_agree(live, second)
