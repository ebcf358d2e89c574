"""A short chaos run, and proof that its checks can fail. `make chaos` is the long one."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import guild
from guild import AgentBuilder, Guild, GuildBuilder
from tests.faults.chaos.accounts import Account, Books, Credit, Order
from tests.faults.chaos.faults import FAULTS
from tests.faults.chaos.model import Model
from tests.faults.chaos.plan import Plan
from tests.faults.chaos.run import run

pytestmark = pytest.mark.timeout(400)

# Each safeguard: its script, its line, what takes the line's place, and the fault that it is there for.
SAFEGUARDS = {
    "the epoch check": (
        "commit.lua",
        "if redis.call('HGET', LEASES, field) ~= lease then",
        "if false then",
        "commit delayed past a takeover",
    ),
    "the commit numbering": (
        "parts/batch.lua",
        "last = tonumber(last)",
        "last = number - 1",
        "dropped reply to a checkpoint",
    ),
}


async def test_the_books_are_right_after_a_short_run():
    report = await run(Plan(seed=1, topology="single", faults=20, messages=15_000))

    assert not report.problems, report
    assert report.faults.total() >= 20 and report.messages >= 15_000
    kinds = [fault for fault in FAULTS if fault.weights["single"]]
    assert report.faults.keys() == {fault.name for fault in kinds}


async def test_the_books_are_right_after_slot_moves_and_a_planned_failover_of_the_shard():
    kinds = ("Cluster slot moving", "planned failover")
    report = await run(Plan(seed=1, topology="cluster", faults=3, messages=6000, only=kinds))

    assert not report.problems, report
    assert report.faults.keys() == set(kinds)


async def test_the_books_are_right_across_shards_after_kills_slot_moves_and_failovers():
    kinds = ("SIGKILL of a worker", "Cluster slot moving", "failover after a crash")
    report = await run(Plan(seed=1, topology="shards-wait", faults=3, messages=4000, only=kinds))

    assert not report.problems, report
    assert report.faults.keys() == set(kinds)


async def test_handlers_race_and_leave_memory():
    report = await run(Plan(seed=1, topology="single", faults=0, messages=1500, ways={"race": 1, "wait": 1}))

    assert not report.problems, report
    # With no fault, a handler is replayed only because it has left memory.
    assert report.seen.keys() == {
        "replays in the same process",
        *(f"races won by {call}" for call in ("ask", "wait_for", "sleep", "step")),
    }


async def test_the_books_show_a_race_whose_winner_changed():
    spec = GuildBuilder("races").add_agent_spec(AgentBuilder(Account).build_spec()).build_spec()
    async with Guild.run(spec, "memory://") as running:
        for winner in ("ask", "ask", "sleep", "step"):
            await running.send("account/0", Credit(amount=1, winner=winner))
        await running.wait_idle()
        books = Books(**await running.state("account/0"))

    (problem,) = [each for each in Model().audit({"account/0": books}, 0) if each.startswith("race:")]
    assert problem.endswith("named sleep as the winner, and then step")


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
async def test_a_run_that_passes_goes_red_without(safeguard, tmp_path):
    script, line, replacement, fault = SAFEGUARDS[safeguard]
    # A commit that removes a message is also refused if that is gone, so only checkpoints rest on one
    # safeguard alone. These handlers spend their time in a step, so the next commit is mostly a checkpoint.
    aimed = Plan(
        seed=1,
        topology="single",
        faults=3,
        messages=100,
        gap=0.3,
        accounts=12,
        ways={"journal": 1},
        step_seconds=0.3,
        only=(fault,),
    )
    report = await run(aimed)
    assert not report.problems, report

    file = shutil.copytree(Path(guild.__file__).parent, tmp_path / "guild") / "streams/lua" / script
    assert file.read_text().count(line) == 1
    file.write_text(file.read_text().replace(line, replacement))
    # A stray checkpoint repeats its sends, or brings back a finished handler's journal. A fault can
    # still fall between two steps and do no harm, so there are several tries.
    for seed in range(1, 6):
        report = await run(replace(aimed, seed=seed, product=tmp_path))
        print(report)
        shutil.rmtree(report.folder, ignore_errors=True)
        if any(problem.startswith(("once:", "leak:")) for problem in report.problems):
            return
    pytest.fail(f"Nothing was repeated or leaked without {safeguard}.")


PAID, CREDITED = {"balance": -5, "next_order": 1}, {"balance": 5, "turnover": 5}


@pytest.mark.parametrize(
    ("payer", "payee", "handled", "at_risk", "expected"),
    [
        (PAID, CREDITED, 2, False, set()),
        (PAID, {"balance": 10, "turnover": 10}, 3, False, {"money", "once"}),
        (PAID | {"balance": -10}, {"balance": 10, "turnover": 10}, 4, False, {"once"}),
        (PAID, CREDITED | {"disorder": ["order: late"]}, 2, False, {"order"}),
        ({}, {}, 0, False, {"loss"}),
        ({}, {}, 0, True, set()),
        (PAID, {}, 1, True, {"money", "once"}),
    ],
    ids=["right", "credited twice", "paid twice", "out of order", "lost", "lost in a failover", "half lost"],
)
def test_the_model_names_what_is_wrong(payer, payee, handled, at_risk, expected):
    model = Model()
    model.accept(0, Order(number=0, way="send", amount=5, route=[1], pause=0), at_risk=at_risk)
    problems = model.audit({"account/0": Books(**payer), "account/1": Books(**payee)}, handled)
    assert {problem.partition(":")[0] for problem in problems} == expected
