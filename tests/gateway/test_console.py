"""The console's routes, and its page in a real browser."""

import asyncio
import re
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect
from pydantic import BaseModel

from guild import Agent, Context, Guild, cron, event
from tests.admin import shop
from tests.admin.shop import Approval, Approve, Charge, Note, Order
from tests.support.gateways import bearer, serving, token_for
from tests.support.guilds import spec_of
from tests.support.prefix_proxy import prefix_proxy
from tests.support.relay import Relay
from tests.support.scripted import Go, Resume, guild_of, parked
from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)>"
LONG = "fulfilment_regional_warehouse_dispatch_coordinator_"
CALLS = {
    "GET /console/overview": 200,
    "GET /console/trace?conversation=abc": 404,
    "POST /console/cancel?conversation=abc": 204,
    "GET /console/dead": 200,
    "GET /console/dead?cursor=x": 422,
    "GET /console/dead?limit=501": 422,
    "GET /console/dead/1-0": 404,
    "POST /console/dead/1-0/retry": 404,
    "DELETE /console/dead/1-0": 404,
    "POST /console/dead/retry": 422,
    "POST /console/dead/discard": 422,
    "GET /console/handlers": 200,
    "GET /console/handlers?cursor=x": 422,
    "GET /console/journal?id=abc": 404,
    "GET /console/instances?agent=mail": 200,
    "GET /console/instances?agent=mali": 404,
    "GET /console/instance?id=mail/1": 404,
}


class Hop(BaseModel):
    to: list[str]


class Courier(Agent):
    @event
    async def hop(self, message: Hop, ctx: Context) -> None:
        if message.to:
            await ctx.send(message.to[0], Hop(to=message.to[1:]))


class Bill(BaseModel):
    cents: int = 0


class Payer(Agent):
    state: Bill

    @event
    async def pay(self, message: Order, ctx: Context) -> None:
        self.state.cents = 2**62 + 1
        await ctx.step("quote", str, MARKUP)
        await ctx.compensate("mail", Note())
        await ctx.step("charge", asyncio.sleep, 3600, limit="bank")

    @cron("0 9 1 1 *", tz="Europe/Berlin")
    async def digest(self, ctx: Context) -> None: ...


@pytest.fixture
def outage(tmp_path):
    (file := tmp_path / "outage").touch()
    return file


@pytest.fixture
async def guild(redis_url):
    async with Guild.run(shop.spec(attempts=1), redis_url) as running:
        yield running


async def sign_in(page, token):
    await page.get_by_label("Token").fill(token)
    await page.get_by_role("button", name="Continue").click()


async def open_console(browser, url, **options):
    page = await browser.open(url, **options)
    page.on("dialog", lambda dialog: dialog.accept())
    await sign_in(page, token_for("ops", operator=True))
    return page


async def press(within, label):
    await within.get_by_role("button", name=label, exact=True).click()


async def test_every_call_needs_an_operator(site):
    async def answers(headers):
        return {call: (await site.http.request(*call.split(), headers=headers)).status_code for call in CALLS}

    assert await answers({}) == dict.fromkeys(CALLS, 401)
    assert await answers(bearer("alice")) == dict.fromkeys(CALLS, 403)
    assert await answers(bearer("ops", operator=True)) == CALLS


async def test_the_routes_for_one_letter_say_what_happened(guild, site):
    receipt = await guild.send("mail", Approve())
    await guild.wait_idle()
    await guild.cancel(receipt.conversation_id)
    path, headers = f"/console/dead/{(await guild.dead_letters())[0].id}", bearer("ops", operator=True)
    calls = [("POST", f"{path}/retry"), ("DELETE", path), ("DELETE", path)]
    assert [(await site.http.request(*call, headers=headers)).status_code for call in calls] == [
        409,
        204,
        404,
    ]


async def test_an_operator_mends_trouble_under_a_prefix_behind_a_proxy(guild, site, browser, outage):
    await guild.send("checkout", Order(id=MARKUP, outage=outage, note=MARKUP))
    await guild.send("cards/lost", Charge(id="lost", outage=outage))
    await guild.send("refunds/9", Order(id="9"))
    await guild.wait_idle()
    async with prefix_proxy(site.url, "/ops/shop") as public:
        page, token = await browser.open(f"{public}console"), token_for("ops", operator=True)
        page.on("dialog", lambda dialog: dialog.accept())
        details, letters = page.get_by_role("dialog"), page.locator("#newest-dead li")

        await sign_in(page, token_for("alice"))
        await expect(page.locator("#sign-in-problem")).to_contain_text("This is for operators")
        await expect(page.locator("#console")).to_be_hidden()
        await sign_in(page, token)
        await expect(page.locator("#graph .agent")).to_have_count(7)
        await expect(page.locator("#graph .agent", has_text="refunds")).to_contain_text("backlog 1")
        await expect(page.locator("#stuck")).to_contain_text("Waits for manager/9 to answer Approve.")

        await press(letters.filter(has_text="cards/lost"), "Open")
        await press(details, "Discard")
        await expect(details).to_contain_text("Discarded 1 dead letter.")
        await expect(details.get_by_role("button", name="Retry")).to_have_count(0)
        await expect(letters).to_have_count(1)
        await press(details, "Close")

        await press(letters, "Open")
        await expect(details.locator("pre")).to_contain_text(MARKUP)
        await details.locator("dd button").click()
        await expect(details.locator(".tree li")).to_have_count(5)
        await expect(details).to_contain_text(f"Attempt 1 failed: ConnectionError: {MARKUP}")
        await expect(page.locator("main img, dialog img")).to_have_count(0)
        outage.unlink()
        await press(details, "Back")
        await press(details, "Retry")
        await expect(page.locator("#newest-dead")).to_have_text("There are no dead letters.")
        await expect(page.locator("#traffic tbody tr").first).to_contain_text(f"cards/{MARKUP}Chargeok")
        await press(details, "Close")

        await press(page.locator("#stuck li").first, "Trace")
        await press(details, "Cancel conversation")
        await expect(details).to_contain_text("It was cancelled.")
        await expect(page.locator("#stuck")).to_have_text("Nothing is stuck.")
        assert all(url.startswith(public) and token not in url for url in browser.requests)
        await page.close()


async def test_each_action_on_a_selection_says_what_happened(guild, site, browser):
    receipts = {key: await guild.send(f"mail/{key}", Approve()) for key in ("cancelled", "taken", "fine")}
    await guild.wait_idle()
    ids = {letter.agent.key: letter.id for letter in await guild.dead_letters()}
    page = await open_console(browser, f"{site.url}/console#dead")
    rows, result = page.locator("#dead-view li"), page.locator("#selection-result")
    await expect(rows).to_have_count(3)
    await guild.cancel(receipts["cancelled"].conversation_id)
    await guild.discard_dead(ids["taken"])

    await press(page, "Select page")
    places = [await row.bounding_box() for row in await rows.all()]
    await press(page, "Retry")
    await expect(result).to_contain_text("Retried 1 dead letter.")
    await expect(result).to_contain_text("its conversation was cancelled. It is still kept.")
    await expect(result).to_contain_text(f"There is no dead letter '{ids['taken']}'")
    for key, fate in {"fine": "retried", "cancelled": "not retried", "taken": "not retried"}.items():
        await expect(rows.filter(has_text=f"mail/{key}").locator(".fate")).to_have_text(fate)
    assert [await row.bounding_box() for row in await rows.all()] == places

    await press(page, "Discard")
    await expect(result).to_contain_text("Discarded 1 dead letter.There is no dead letter")


async def test_two_thousand_dead_letters_are_counted_paged_filtered_and_cleared(guild, site, browser, outage):
    await asyncio.gather(*(guild.send("mail/old", Approve()) for _ in range(60)))
    await guild.wait_idle()
    await asyncio.gather(*(guild.send(f"stock/{n}", Approve()) for n in range(1939)))
    await guild.send("cards/1", Charge(id="1", outage=outage))
    await guild.wait_idle(120)
    page = await open_console(browser, f"{site.url}/console")
    view = page.locator("#dead-view")
    rows = view.locator("li")

    await page.locator("#agents tr", has_text="mail").locator("[data-label=Dead]").get_by_text("60").click()
    await expect(view.locator("[name=agent] option")).to_have_text(
        ["All (2,000)", "cards (1)", "mail (60)", "stock (1,939)"]
    )
    await expect(rows).to_have_count(50)
    await rows.first.get_by_role("checkbox").check()
    await press(view, "Next")
    await expect(rows).to_have_count(10)
    await expect(view.get_by_role("button", name="Next")).to_be_disabled()
    await rows.last.get_by_role("checkbox").check()
    await press(view, "Previous")
    await expect(rows.first.get_by_role("checkbox")).to_be_checked()
    await press(view, "Discard")
    await expect(view).to_contain_text("Discarded 2 dead letters.")

    await view.get_by_label("Agent").select_option("")
    await view.get_by_label("Reason").select_option("no_handler")
    await press(view, "Select all 1,997")
    await expect(page.locator("#selected")).to_have_text("1,997 selected")
    await guild.send("mail/late", Approve())
    await guild.wait_idle()
    await press(view, "Discard")
    await expect(view).to_contain_text("Discarded 1,997 dead letters.")
    assert [str(letter.agent) for letter in await guild.dead_letters()] == ["cards/1", "mail/late"]


async def test_a_selection_from_several_shards_is_retried_in_its_old_order(redis_url, browser):
    async def order():
        letters = sorted(await guild.dead_letters(), key=lambda letter: letter.agent.key)
        return [letter.message_id for letter in letters]

    spec = shop.spec().model_copy(update={"shards": 3})
    async with Guild.run(spec, redis_url) as guild, serving(guild) as site:
        sent = await asyncio.gather(*(guild.send(f"mail/{n // 12}", Approve()) for n in range(72)))
        await guild.wait_idle()
        page = await open_console(browser, f"{site.url}/console#dead")
        await press(page, "Select all 72")
        await expect(page.locator("#selected")).to_have_text("72 selected")
        await press(page, "Retry")
        await expect(page.locator("#selection-result")).to_have_text("Retried 72 dead letters.")
        await guild.wait_idle()
        assert await order() == [each.message_id for each in sent]


async def test_a_trace_finds_what_is_queued_and_follows_it_to_its_end(redis_url, browser):
    async with Guild.run(shop.spec(), redis_url, agents=[]) as guild, serving(guild) as site:
        sent = await asyncio.gather(*(guild.send("mail", Note()) for _ in range(1001)))
        page = await open_console(browser, f"{site.url}/console")
        details = page.get_by_role("dialog")
        await expect(page.locator("#verdict")).to_have_text("needs attention")
        await expect(page.locator("#graph .agent", has_text="mail")).to_contain_text("no worker · backlog 1K")
        await page.get_by_label("Conversation id").fill(sent[500].conversation_id)
        await page.keyboard.press("Enter")
        await expect(details).to_contain_text("No live worker hosts mail.")
        await expect(details.get_by_role("button", name="Cancel conversation")).to_be_visible()

        await guild.register("mail", shop.Mail)
        await expect(details).to_contain_text("It has finished.")
        await expect(details.get_by_role("button", name="Cancel conversation")).to_have_count(0)


async def test_a_gateway_that_hangs_is_not_called_healthy(guild, site, browser):
    await guild.send("mail", Approve())
    await guild.wait_idle()
    address = urlsplit(site.url)
    gateway = SimpleNamespace(url=site.url, address=address.netloc, host=address.hostname, port=address.port)
    with Relay(gateway) as relay:
        page = await browser.open("about:blank")
        await page.clock.install()
        await page.goto(f"{relay.url}/console#dead")
        await sign_in(page, token_for("ops", operator=True))
        verdict, notice = page.locator("#verdict"), page.locator("#stale")
        await page.get_by_role("checkbox").check()
        await expect(verdict).to_have_text("healthy")

        relay.go_silent()
        await press(page, "Retry")
        await page.clock.run_for(10_000)
        await expect(verdict).to_have_text("unknown")
        await expect(notice).to_have_text(re.compile(r"The gateway .* The figures are \d\ds old."))
        await page.clock.run_for(20_000)
        await expect(notice).to_contain_text("The gateway does not answer.")
        await expect(page.locator("#selection-result")).to_contain_text("may or may not have been retried")

        relay.resume()
        await expect(verdict).to_have_text("healthy")
        await expect(notice).to_be_hidden()
        relay.refuse()
        relay.cut()
        await expect(notice).to_contain_text("The gateway cannot be reached.")


async def test_rows_stay_still_under_the_pointer_and_the_focus(guild, site, browser):
    await guild.send("mail/first", Approve())
    await guild.wait_idle()
    page = await open_console(browser, f"{site.url}/console")
    rows, totals = page.locator("#newest-dead li"), page.locator("#totals")
    await rows.first.hover()
    await expect(page.locator("section:has(#stuck)")).to_have_attribute("style", re.compile("height"))
    aimed = await rows.first.bounding_box()

    await guild.send("refunds/9", Order(id="9"))  # The panel above gets two rows.
    await guild.send("mail/second", Approve())
    await expect(totals).to_contain_text("Waiting2Parked0Dead letters2")
    await expect(rows).to_have_text([re.compile("mail/first")])
    assert await rows.first.bounding_box() == aimed
    await page.mouse.move(0, 0)
    await expect(rows).to_have_count(2)

    await page.keyboard.press("Tab")
    await rows.first.get_by_role("button").focus()
    await guild.send("mail/third", Approve())
    await expect(totals).to_contain_text("Dead letters3")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("mail/second")


async def test_limits_schedules_instances_and_journals(redis_url, browser):
    spec = spec_of(payer=Payer, mail=shop.Mail, settings={"grace": 0.1})
    spec = spec.model_validate({**dict(spec), "limits": {"bank": {"rate": "9/1h", "concurrency": 1}}})
    async with Guild.run(spec, redis_url) as guild, serving(guild) as site:
        await asyncio.gather(*(guild.send(f"payer/{n}", Order(id="1")) for n in range(120)))
        page = await open_console(browser, f"{site.url}/console")
        details, view = page.get_by_role("dialog"), page.locator("#instances-view")
        await expect(page.locator("#limits td")).to_have_text(["bank", "1 of 1", "1 of 9/1h", "119"])
        await expect(page.locator("#schedules")).to_contain_text("payer.digest0 9 1 1 * (Europe/Berlin)in ")

        await page.get_by_role("link", name="Handlers").click()
        handler = page.locator("#handlers-view li").first
        await expect(handler).to_contain_text("If it fails or is cancelled, it sends Note to mail/default.")
        key = (await handler.locator("strong").inner_text()).partition("/")[2]

        await page.get_by_role("link", name="Instances").click()
        await view.get_by_label("Agent").select_option("payer")
        await expect(view.get_by_role("button", name="Next")).to_be_enabled()
        await view.get_by_label("Key starts with").fill(key)
        await page.keyboard.press("Enter")
        await expect(view.locator("li")).to_have_count(sum(str(n).startswith(key) for n in range(120)))
        await press(view, f"payer/{key}")
        await expect(details.locator("pre")).to_contain_text(f'"cents": {2**62 + 1}')
        await press(details, "Journal")
        await expect(details.locator("li > div")).to_have_text(
            [f'stepquoteok"{MARKUP}"', "compensateNote to mail/defaultpending", "stepchargeopen"]
        )


async def test_a_parked_handler_shows_both_calls_and_its_journal(redis_url, browser):
    async def before(state, message, ctx):
        await ctx.wait_for(Resume)

    async def after(state, message, ctx):
        await ctx.wait_for(Approval)

    async with Guild.run(guild_of(before), redis_url) as guild:
        await asyncio.gather(guild.send("main/a", Go()), guild.send("main/b", Go()))
        await guild.wait_idle()
    async with Guild.run(guild_of(after), redis_url) as guild, serving(guild) as site:
        await guild.send("main/a", Resume())
        await eventually(lambda: parked(guild), 30)
        page = await open_console(browser, f"{site.url}/console")
        await page.locator("#totals div", has_text="Parked").get_by_role("link").click()
        row = page.locator("#handlers-view li")
        await expect(row).to_contain_text("called wait_for(Approval) where it had called wait_for(Resume).")
        await press(row, "Journal")
        await expect(page.get_by_role("dialog").locator("li")).to_contain_text("wait_forResume")


NAMES_IN_BOXES = """(boxes) => boxes.map(
    (box) => [...box.querySelectorAll(".label")].map((line) => line.textContent).join(""))"""
ARROWS_THROUGH_BOXES = """() => [...document.querySelectorAll("#graph .arrow")].filter((arrow) => {
    const boxes = [...arrow.ownerSVGElement.querySelectorAll("rect")].map((b) => b.getBoundingClientRect());
    for (let along = 0; along < arrow.getTotalLength(); along += 8) {
        const { x, y } = arrow.getPointAtLength(along).matrixTransform(arrow.getScreenCTM());
        if (boxes.some((b) => x > b.left + 2 && x < b.right - 2 && y > b.top && y < b.bottom)) return true;
    }
}).length"""
SPILLING = """() => [document.documentElement, ...document.querySelectorAll("section, dialog, td, li, dd")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.outerHTML.slice(0, 80))"""


async def test_forty_agents_with_long_names_on_a_desktop_and_a_phone(redis_url, browser):
    names = [f"{LONG}{number:02}" for number in range(40)]
    spec = spec_of(settings={"partitions": 1}, **dict.fromkeys(names, Courier))
    async with Guild.run(spec, redis_url) as guild, serving(guild) as site:
        for path in ([0, 1, 2, 3, 4, 0], [0, 4], [1, 3], [5, 2, 5], *([6, n] for n in range(7, 30))):
            await guild.send(names[path[0]], Hop(to=[names[n] for n in path[1:]]))
        await guild.send(f"{names[0]}/{'k' * 150}", Approve())
        await guild.wait_idle()
        page = await open_console(browser, f"{site.url}/console")

        await expect(page.locator("#graph .arrow")).to_have_count(32)
        assert await page.evaluate(ARROWS_THROUGH_BOXES) == 0
        assert sorted(await page.locator("#graph .agent").evaluate_all(NAMES_IN_BOXES)) == names
        await page.get_by_label("Show the links of").select_option(label=names[1])
        assert sorted(await page.locator("#graph .agent").evaluate_all(NAMES_IN_BOXES)) == names[:4]
        await page.get_by_label("Show the links of").select_option(label="Whole guild")

        for width in (1360, 360):
            await page.set_viewport_size({"width": width, "height": 800})
            await page.get_by_role("link", name="Overview").click()
            await expect(page.locator("#agents")).to_be_visible()
            assert await page.locator("#agents td:first-child").all_inner_texts() == names
            assert await page.evaluate(SPILLING) == []
            await page.locator("#views").get_by_role("link", name="Dead letters").click()
            await press(page.locator("#dead-view"), "Open")
            await expect(page.get_by_role("dialog").locator("pre")).to_be_visible()
            assert await page.evaluate(SPILLING) == []
            await page.keyboard.press("Escape")
