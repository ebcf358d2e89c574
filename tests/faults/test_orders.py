"""A short run of the order example under faults, and proof that its checks can fail.

`make chaos-orders` is the long one.
"""

import shutil

import pytest

from tests.faults.orders.audit import audit
from tests.faults.orders.plan import Plan, fate, item_of
from tests.faults.orders.run import run

pytestmark = pytest.mark.timeout(400)

SMALL = {"seed": 1, "customers": 40, "rate": 10, "period": 0.2, "concurrency": 4, "settle_within": 2}


async def test_each_order_is_shipped_or_undone_in_the_guild_and_in_its_restored_copy():
    report = await run(Plan(orders=120, kills=1, **SMALL))

    assert not report.problems, report
    assert report.original.endings.total() == 120
    assert {"shipped", "declined, undone after charge"} < report.original.endings.keys()
    assert report.copy.endings.total() >= 60


async def test_a_careless_shop_fails_the_run():
    report = await run(
        Plan(orders=40, kills=0, backup=False, careless=True, **SMALL | {"concurrency": 1, "rate": 5})
    )
    shutil.rmtree(report.folder, ignore_errors=True)

    assert {"once", "undo", "rate", "concurrency"} <= {each.partition(":")[0] for each in report.problems}


GOOD, DECLINED = (next(str(n) for n in range(999) if fate(1, n) == each) for each in ("good", "declined"))
SHIPPED = "placed reserved charged settled shipped"
UNDONE = "placed reserved charged refunded released"


@pytest.mark.parametrize(
    ("order", "calls", "history", "sold", "expected"),
    [
        (GOOD, "reserve charge ship", SHIPPED, 1, set()),
        (DECLINED, "reserve charge refund release", UNDONE, 0, set()),
        (GOOD, "reserve charge ship refund release", UNDONE, 0, {"undo"}),
        (GOOD, "reserve charge", "placed reserved charged", 0, {"undo"}),
        (GOOD, "reserve charge refund release", UNDONE, 0, {"fate"}),
        (GOOD, "", "", 0, {"fate"}),
        (DECLINED, "reserve charge ship", SHIPPED, 1, {"fate"}),
        (DECLINED, "reserve charge refund release", f"{UNDONE} refunded released", 0, {"books"}),
        (GOOD, "reserve charge ship", SHIPPED, 2, {"books"}),
    ],
    ids=[
        "shipped",
        "undone",
        "shipped and refunded",
        "unfinished",
        "undone for no reason",
        "lost",
        "shipped unpaid",
        "compensated twice",
        "counted twice",
    ],
)
def test_the_audit_names_what_is_wrong(order, calls, history, sold, expected):
    keys = {"release": "reserve", "refund": "charge"}
    ledger = [
        {"at": 0, "what": what, "key": keys.get(what, what), "order": order, "acted": True, "open": 1}
        for what in calls.split()
    ]
    problems, _ = audit(Plan(1, 1, 0), ledger, {order: history.split()}, set(), {item_of(order): sold})
    assert {problem.partition(":")[0] for problem in problems} == expected
