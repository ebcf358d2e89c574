"""`GuildClient` against a real gateway, in Node and in a browser, and the package outside the checkout."""

import asyncio
import json
import subprocess

import pytest

from guild import Guild, RawMessage
from guild.gateway import mint_token
from tests.children.specs import twin_spec
from tests.support.browser import browser  # noqa: F401
from tests.support.gateways import SECRET, serving, token_for
from tests.support.node import PACKAGE, build_package
from tests.support.waiting import eventually

SEEN = {
    "repeated": True,
    "state": [1],
    "failures": [
        ["Refused", "refused"],
        ["RemoteError", "Declined"],
        ["InvalidValue", "invalid"],
        ["Unauthorized", "forbidden"],
    ],
    "questions": [1, 0],
    "late": ["QuestionClosed", "question_closed"],
    "reply": "Hello, Ann",
    "resumed": ["ready", "question_closed", "response"],
    "threads": [["a/b é", "Greeting"]],
    "cleared": [],
    "deleted": [],
    "agents": ["twin"],
    "cancelled": ["alert", True],
}


@pytest.fixture
async def access(tmp_path, redis_url):
    spec = twin_spec("typescript", tmp_path / "marks")
    async with Guild.run(spec, redis_url) as guild, serving(spec.id, redis_url) as site:
        service = mint_token("shop", secret=SECRET, allow=["agent:twin", "topic:news"])
        yield {"url": site.url, "user": token_for("ann"), "service": service}
        assert await eventually(lambda: guild.state("notes/large")) == {
            "seen": [{"snake_case": 2**64 + 1}],
            "open": None,
        }


async def test_the_client_in_node(access):
    program = """
        import * as guild from "guild-agents";
        import { tour } from "./test/tour.mjs";
        console.log(JSON.stringify(await tour(guild, JSON.parse(process.argv[1]))));
    """
    command = ["node", "--input-type=module", "--eval", program, json.dumps(access)]
    printed = await asyncio.to_thread(subprocess.check_output, command, cwd=PACKAGE, timeout=90)
    assert json.loads(printed) == SEEN


async def test_the_client_in_a_browser(access, browser):  # noqa: F811
    page = await browser.open(f"{access['url']}/healthz", bypass_csp=True)
    await page.route(
        "**/package/**",
        lambda route: route.fulfill(
            path=PACKAGE / route.request.url.partition("/package/")[2], content_type="text/javascript"
        ),
    )
    script = """async (access) => {
        const { tour } = await import("/package/test/tour.mjs");
        return tour(await import("/package/dist/client/index.js"), { ...access, url: "/" });
    }"""
    assert await page.evaluate(script, access) == SEEN


@pytest.fixture
def project(tmp_path):
    """A folder with the packed package installed in it, and nothing else."""
    build_package()
    # Without its scripts, since a build would rewrite the files that other tests are running.
    pack = ["npm", "pack", "--silent", "--ignore-scripts", "--pack-destination", tmp_path]
    packed = subprocess.check_output(pack, cwd=PACKAGE, text=True).strip()
    (tmp_path / "package.json").write_text('{"type": "module"}')
    subprocess.run(["npm", "install", "--offline", "--no-audit", f"./{packed}"], cwd=tmp_path, check=True)
    (tmp_path / "guild.yaml").write_text("id: shop\nagents: [{id: pricing, command: [node, pricing.js]}]")
    (tmp_path / "pricing.ts").write_text("""
        import { agent, serve } from "guild-agents";
        serve({ pricing: agent({ state: { quotes: 0 }, rpc: { Want: (_, ctx) => ++ctx.state.quotes } }) });
    """)
    tsc = [PACKAGE / "node_modules/.bin/tsc", "--strict", "--module", "nodenext", "pricing.ts"]
    subprocess.run(tsc, cwd=tmp_path, check=True)
    return tmp_path


async def test_the_packed_package_works_outside_the_checkout(project, redis_url):
    async with Guild.run(project / "guild.yaml", redis_url) as guild:
        assert [await guild.ask("pricing", RawMessage("Want", {})) for _ in range(2)] == [1, 2]
