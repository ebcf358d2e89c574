"""What a person does on the chat page."""

from playwright.async_api import expect

from tests.support.waiting import eventually

PATIENCE = 30


async def sign_in(browser, url, credential, *, clock=False, **options):
    """With `clock`, the test can stop and advance the page's time."""
    page = await browser.open("about:blank" if clock else url, **options)
    if clock:
        await page.clock.install()
        await page.goto(url)
    await expect(page.locator("#credential")).to_be_focused()
    await say(page, credential)
    await connected(page)
    return page


async def connected(page):
    await expect(page.get_by_role("status")).to_have_text("Connected")
    await expect(page.get_by_label("Message")).to_be_focused()


async def say(page, text):
    await page.keyboard.insert_text(text)
    await page.keyboard.press("Enter")


async def confirm(page, name):
    await page.get_by_role("button", name=name, exact=True).click()
    await page.get_by_role("dialog").get_by_role("button", name=name).click()
    await expect(page.get_by_role("dialog")).to_be_hidden()


async def shown(page):
    """The class and the words of each thing in the conversation."""
    return await page.locator("#log > *").evaluate_all("all => all.map(it => [it.className, it.textContent])")


async def all_agree(live, second):
    """The second tab shows what the live one does, and so it does after a reload."""

    async def same():
        assert await shown(second) == await shown(live) != []
        return True

    await eventually(same, PATIENCE)
    await second.reload()
    await connected(second)
    await eventually(same, PATIENCE)
