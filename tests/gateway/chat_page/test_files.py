import random
import struct
import zlib

from playwright.async_api import expect

from tests.support.chat_page import connected, say, sign_in
from tests.support.gateways import token_for

AT_THE_END = "view => view.scrollTop > 0 && view.scrollHeight - view.scrollTop - view.clientHeight < 2"


def photo(name, side):
    """A PNG of noise, which takes three bytes a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + random.Random(row).randbytes(3 * side) for row in range(side))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return {"name": name, "mimeType": "image/png", "buffer": data}


def file(name, size):
    return {"name": name, "mimeType": "application/pdf", "buffer": bytes(size)}


async def test_files_are_checked_when_picked_and_stay_by_name(browser, site):
    page = await sign_in(browser, site.url, token_for("alice"), viewport={"width": 800, "height": 600})
    pick, attached = page.locator("#files").set_input_files, page.locator("#attached span")
    await pick([file("big.pdf", 1_700_000), file("full.pdf", 1_560_000)])
    told = "Not attached: big.pdf (1.7 MB). The files of one message may have 1.56 MB together."
    await expect(page.get_by_role("alert")).to_have_text(told)
    await pick(photo("photo.png", 300))
    await expect(page.get_by_role("alert")).to_contain_text("Not attached: photo.png (271 kB)")
    await say(page, "note as large as was promised")
    await expect(page.locator(".assistant")).to_contain_text("Noted")

    await pick([photo("photo.png", 300), file("wrong.pdf", 10)])
    await pick(file("right.pdf", 10))
    await page.get_by_role("button", name="Remove wrong.pdf").click()
    await expect(attached).to_have_text(["photo.png", "right.pdf"])
    await page.keyboard.press("Enter")
    await expect(page.locator(".assistant img")).to_have_js_property("naturalWidth", 300)
    view = page.locator("#scroller")
    await view.evaluate("() => new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
    assert await view.evaluate(AT_THE_END)

    await view.evaluate("view => view.scrollTop = 0")
    await site.ask("alice", "while she reads")
    await expect(page.locator(".assistant").last).to_have_text("while she reads")
    await view.evaluate("() => new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
    assert await view.evaluate("view => view.scrollTop") == 0

    names = ["full.pdf", *["photo.png", "right.pdf"] * 2]
    await expect(page.locator("figcaption")).to_have_text(names)
    await page.reload()
    await connected(page)
    await expect(page.locator("figcaption")).to_have_text(names)
    await expect(page.get_by_role("figure", name="photo.png").first).to_contain_text("too large to keep")
