import asyncio
import base64
import os
import sys
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI
from playwright.async_api import expect

from guild import Guild
from guild.gateway import create_app
from tests.support.chat_page import confirm, say, sign_in
from tests.support.gateways import SECRET, serving, token_for
from tests.support.ports import HOST, Port
from tests.support.servers import PROJECT
from tests.support.waiting import eventually

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@asynccontextmanager
async def gateway_process(file, url, port):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "guild", "gateway", file, "--url", url, "--port", str(port)),
        env=os.environ | {"GUILD_JWT_SECRET": SECRET},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        async with asyncio.timeout(60):
            while b"listening" not in (line := await process.stderr.readline()):
                assert line, "The gateway ended."
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def test_a_manager_approves_a_large_refund_after_the_gateway_was_killed(browser, redis_url):
    file, port = PROJECT / "config/support.yaml", Port()
    address, tokens = f"http://{HOST}:{port.number}/", [token_for("alice"), token_for("manager")]
    async with Guild.run(file, redis_url) as guild:
        async with gateway_process(file, redis_url, port.number) as first:
            customer, manager = [await sign_in(browser, address, token) for token in tokens]
            await say(customer, "Please refund order 1002")
            await expect(customer.get_by_role("log")).to_contain_text("I have started a refund of $250")
            question = manager.get_by_role("form", name="Question")
            await expect(question).to_contain_text("Refund $250 to alice")
            first.kill()
            await expect(manager.get_by_role("status")).to_have_text("Reconnecting…")

        await guild.user("alice").ask("Where is order 1003?")
        async with gateway_process(file, redis_url, port.number) as second:
            await expect(manager.get_by_role("status")).to_have_text("Connected")
            await question.get_by_role("button", name="Yes").click()
            await expect(question).to_have_count(0)
            said = ["Please refund", "I have started", "Where is", "coffee grinder", "on its way back to you"]
            await expect(customer.get_by_role("article")).to_have_count(5)
            await expect(customer.get_by_role("article")).to_contain_text(said)
            await customer.reload()
            await expect(customer.get_by_role("article")).to_contain_text(said)
            await expect(manager.get_by_role("article")).to_have_count(0)
    port.release()
    assert second.returncode == 0
    assert not [url for url in browser.requests for token in tokens if token in url]


async def test_the_page_works_by_keyboard_at_phone_width(browser, guild):
    async with serving(guild, secret=None) as site:
        page = await sign_in(browser, site.url, "zoë", viewport={"width": 340, "height": 640})
        log, press = page.get_by_role("log"), page.keyboard.press

        await say(page, "hang thinking")
        await expect(page.locator(".draft")).to_have_text("thinking")
        for key in ("Tab", "Tab", "Tab", "Enter"):
            await press(key)
        await expect(log).to_contain_text("Your message was cancelled")
        await expect(page.get_by_role("button", name="Stop")).to_be_hidden()

        await say(page, "book")
        await page.get_by_label("Name", exact=True).focus()
        await page.keyboard.type("Ann")
        for key in ("Tab", "4", "Tab", "g", "Tab", "Enter"):
            await press(key)
        await expect(log).to_contain_text("Booking(name='Ann', seats=4, room='garden', note=None)")
        await expect(page.get_by_label("Message")).to_be_focused()

        await page.get_by_label("Talk to").select_option("Sales")
        await page.get_by_label("Message").focus()
        await say(page, "w" * 300)
        await expect(log).to_contain_text("This is sales/zoë")
        for part in ("html", "#scroller"):
            assert await page.locator(part).evaluate("part => part.scrollWidth") <= 340


async def test_what_is_written_stays_text_and_what_is_refused_is_kept(browser, guild):
    async with serving(guild, limits={"max_body_bytes": 5000}) as site:
        page = await browser.open(site.url)
        await page.get_by_label("Token").fill("not.a.token")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("The token is malformed")
        await say(page, token_for("alice"))
        await expect(page.get_by_label("Message")).to_be_focused()

        markup = f"<img src={site.url}/bait onerror=alert(1)>"
        await say(page, f"{markup} **bold** [link](javascript:alert(1)) ![remote]({site.url}/bait)")
        await expect(page.locator(".assistant strong")).to_have_text("bold")
        await site.say(
            "alice",
            [{"type": "image", "url": f"{site.url}/bait"}, {"type": "file", "url": "javascript:alert(1)"}],
        )
        await site.say("alice", f"refuse {markup}")
        await site.say("alice", f"confirm {markup}")
        await expect(page.locator(".alert")).to_contain_text(markup)
        await expect(page.locator(".question")).to_contain_text(markup)
        await expect(page.locator("main img, main a[href^=javascript]")).to_have_count(0)
        await page.get_by_role("button", name="No", exact=True).click()

        picture = {"name": "dot.png", "mimeType": "image/png", "buffer": base64.b64decode(PIXEL)}
        await page.locator("#files").set_input_files(picture)
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator(".assistant img")).to_have_js_property("naturalWidth", 1)

        await say(page, "x" * 6000)
        await expect(page.get_by_role("alert")).to_contain_text("too large")
        await expect(page.get_by_label("Message")).to_have_value("x" * 6000)

        assert "default-src 'none'" in (await site.http.get("/")).headers["content-security-policy"]
        own = (site.url, site.url.replace("http", "ws"), "data:")
        assert [url for url in browser.requests if "bait" in url or not url.startswith(own)] == []


async def test_the_page_works_under_a_path_of_another_app(browser, guild):
    app, port = FastAPI(), Port()
    app.mount("/help/chat", create_app(guild, identify=lambda connection: connection.cookies.get("name")))
    server = uvicorn.Server(uvicorn.Config(app, host=HOST, port=port.number, log_config=None))
    running = asyncio.create_task(server.serve())
    try:
        await eventually(lambda: server.started)
        page = await browser.open(f"http://{HOST}:{port.number}/help/chat")
        await expect(page.get_by_role("alert")).to_have_text("You are not signed in.")
        await page.context.add_cookies([{"name": "name", "value": "carol", "url": page.url}])
        await page.get_by_role("button", name="Continue").click()
        await expect(page.get_by_label("Message")).to_be_focused()
        await say(page, "note this")
        await expect(page.get_by_role("article")).to_have_text(["note this", "Noted: this"])

        await confirm(page, "Forget me")
        await expect(page.get_by_text("Nothing has been said yet")).to_be_visible()
    finally:
        server.should_exit = True
        await running
        port.release()
