import json

from playwright.async_api import expect

from guild import Guild
from tests.support.chat_page import say, sign_in
from tests.support.gateways import serving, token_for
from tests.support.servers import PROJECT


async def test_one_gesture_answers_one_question(browser):
    async with Guild.run(PROJECT / "config/support.yaml", "memory://") as guild, serving(guild) as site:
        for customer in ("ann", "ben", "cy"):
            await guild.user(customer).ask("refund order 1002")
            await guild.wait_idle()
        page = await sign_in(browser, site.url, token_for("manager"), clock=True)
        yes, answered = page.get_by_role("button", name="Yes"), page.get_by_label("Answered")

        async def press_on_the_first_yes(count):
            box = await yes.first.bounding_box()
            await page.mouse.move(box["x"] + 5, box["y"] + 5)
            await page.mouse.down(click_count=count)
            await page.mouse.up(click_count=count)

        await expect(yes.first).to_be_enabled()
        await page.clock.pause_at(await page.evaluate("Date.now() / 1000 + 60"))
        await press_on_the_first_yes(1)
        await expect(answered).to_have_count(1)
        await press_on_the_first_yes(1)  # A second tap, just as the next button has moved under it.
        await page.clock.run_for(1000)
        await press_on_the_first_yes(2)  # The second half of a very slow double click.
        await page.clock.resume()

        await page.get_by_role("button", name="No", exact=True).first.click()
        await expect(answered).to_contain_text(["to ann", "to ben"])
        await expect(answered.locator("strong")).to_have_text(["Yes", "No"])
        assert sum("/v1/questions/" in url for url in browser.requests) == 2
        assert ["to cy" in each.text for each in await guild.user("manager").questions()] == [True]


async def test_a_form_has_real_controls_and_keeps_what_a_validator_refused(browser, site, guild):
    page = await sign_in(browser, site.url, token_for("alice"), timezone_id="Europe/Berlin")
    await say(page, "plan")
    form = page.get_by_role("form", name="Question")
    await form.get_by_label("Budget").fill("9.10")
    await form.get_by_label("Day").fill("2031-05-17")
    await form.get_by_label("Leaves").fill("2031-05-17T08:30")
    for name in ("Ann", "Nobody", "Ben"):
        await form.get_by_role("button", name="Add to Names").click()
        await page.keyboard.type(name)
    await form.get_by_role("button", name="Remove").nth(1).click()
    for box in ("breakfast", "dinner", "Fill in Then"):
        await form.get_by_label(box).check()
    await form.get_by_label("City").first.fill("Oslo")
    await form.get_by_label("City").last.fill("Bergen")
    await form.get_by_role("button", name="Add to Bags").click()
    await page.keyboard.type("large")
    await form.get_by_label("Value").fill("2")
    await form.get_by_label("Fill in Seat").check()
    await form.get_by_label("Kind of Seat").select_option("Whole number")
    await form.get_by_role("group", name="Seat").get_by_role("spinbutton").fill("14")

    for budget in ("9.99", "10.10"):
        before = await page.get_by_label("Answered").count()
        await form.get_by_role("button", name="Answer").click()
        await expect(page.get_by_label("Answered")).to_have_count(before + 1)
        await expect(form.get_by_role("alert")).to_contain_text("that buys no ticket")
        await page.reload()
        await expect(form.get_by_label("Budget")).to_have_value("9.99" if before else "9.10")
        await form.get_by_label("Budget").fill(budget)
    await form.get_by_role("button", name="Answer").click()

    await expect(page.get_by_label("Answer", exact=True)).to_be_visible()
    assert json.loads((await guild.user("alice").history())[-1].text) == {
        "budget": "10.10",
        "day": "2031-05-17",
        "leaves": "2031-05-17T06:30:00Z",
        "names": ["Ann", "Ben"],
        "meals": ["breakfast", "dinner"],
        "route": {"city": "Oslo", "then": {"city": "Bergen", "then": None}},
        "bags": {"large": 2},
        "seat": 14,
        "remark": None,
    }
