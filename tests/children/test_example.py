"""The shipped guild that mixes both languages."""

import re

import pytest

from guild import RawMessage
from tests.faults.chaos import mixed
from tests.faults.chaos.plan import Plan
from tests.support.node import PACKAGE, build_package


async def test_each_language_asks_the_other(run_guild):
    build_package()
    async with run_guild(PACKAGE / "example/guild.yaml", replay=True) as guild:
        quote = await guild.ask("desk/ann", RawMessage("Want", {"item": "marinara", "count": 2}))
        assert quote["sold"] == 2 and 2400 <= quote["cents"] < 2500
        await guild.wait_idle()
        assert await guild.state("ledger") == {"quotes": 1, "cents": quote["cents"]}


@pytest.mark.timeout(400)
async def test_its_counts_are_exact_through_kills_of_children_and_of_a_worker():
    report = await mixed.run(Plan(seed=1, topology="mixed", faults=5, messages=1500))
    assert not report.problems, report
    assert report.faults == {"SIGKILL of a child process": 4, "SIGKILL of a worker": 1}


async def test_the_agent_in_the_manual_runs(run_guild, tmp_path):
    build_package()
    page = (PACKAGE.parent / "docs/typescript.md").read_text()
    for text, name in re.findall(r"(?s)```(?:js|yaml)\n((?://|#) (\S+)\n.*?)```", page):
        (tmp_path / name).write_text(text)
    (modules := tmp_path / "node_modules").mkdir()
    (modules / "guild-agents").symlink_to(PACKAGE)
    (modules / "zod").symlink_to(PACKAGE / "node_modules/zod")
    async with run_guild(tmp_path / "guild.yaml") as guild:
        quote = await guild.ask("pricing", RawMessage("Want", {"item": "marinara", "count": 2}))
    assert quote["quote"] == 1 and 2400 <= quote["cents"] < 2500
