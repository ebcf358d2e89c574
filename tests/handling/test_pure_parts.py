"""The decisions that need no Redis: shares, retries, budgets and mailboxes."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from guild import AgentInfo, Refused, Settings, WorkerInfo
from guild.handling.mailbox import Delivery, Mailbox
from guild.handling.policies import Budget, retry_pause
from guild.outbound.batch import new_head
from guild.worker.assignment import eligible, fair_shares


@settings(derandomize=True, deadline=None)
@given(
    owners=st.lists(st.sampled_from([None, *"abcde"]), min_size=1, max_size=20),
    workers=st.lists(st.sampled_from("abcdef"), min_size=1, unique=True),
    data=st.data(),
)
def test_shares_are_fair_and_settle_without_needless_moves(owners, workers, data):
    plan = fair_shares(owners, workers)
    counts = [Counter(plan)[worker] for worker in workers]
    assert sum(counts) == len(owners)
    assert max(counts) - min(counts) <= 1
    for worker in workers:
        kept = sum(old == new == worker for old, new in zip(owners, plan, strict=True))
        assert kept == min(owners.count(worker), plan.count(worker))
    halfway = [new if data.draw(st.booleans()) else old for old, new in zip(owners, plan, strict=True)]
    assert Counter(fair_shares(halfway, workers)) == Counter(plan)
    assert fair_shares(plan, workers) == plan


def test_only_the_newest_hosts_of_an_agent_get_its_partitions():
    def worker(name, revision, *agents):
        return WorkerInfo(id=name, host="h", pid=1, revision=revision, agents=agents)

    workers = [worker("old", 1, "a", "b"), worker("new", 2, "a"), worker("idle", 3)]
    assert eligible(AgentInfo(id="a", name="", partitions=1), workers) == ["new"]
    assert eligible(AgentInfo(id="b", name="", partitions=1), workers) == ["old"]
    assert eligible(AgentInfo(id="a", name="", partitions=1, host="old"), workers) == ["old"]


def test_retries_back_off_and_end():
    limits = Settings(attempts=5, retry_delay=1, retry_max_delay=5)
    assert [retry_pause(OSError(), n, None, False, limits) for n in range(1, 6)] == [1, 2, 4, 5, None]
    assert retry_pause(OSError(), 1, None, True, limits) is None
    assert retry_pause(OSError(), 1, 1, True, limits) == 1
    assert retry_pause(Refused(), 1, 9, False, limits) is None


def test_a_budget_is_per_conversation_and_starts_afresh_after_a_delay():
    budget, head = Budget(Settings(message_budget=2, max_hops=3)), {**new_head("c", "T"), "hops": 1}
    assert [budget.spend(head), budget.spend(head)] == [None, None]
    assert budget.spend(head).limit == "message_budget"
    assert budget.spend({**head, "spell": "later"}) is None
    assert budget.spend({**head, "conv": "other", "hops": 4}).limit == "max_hops"


def test_a_mailbox_keeps_inbox_order_through_spills_and_rewinds():
    first, second, third = (Delivery(entry_id, "k", {}, b"") for entry_id in (b"5-9", b"5-10", b"6-0"))
    mailbox = Mailbox([b"5-10", b"5-11", third, b"7-0"])
    assert mailbox.next_spilled(3) == [b"5-10", b"5-11"]
    assert mailbox.fill({b"5-10": second, b"5-11": None}) == [second]
    mailbox.put_back([first])
    assert list(mailbox) == [first, second, third, b"7-0"]
    assert mailbox.after(b"5-10") == [third, b"7-0"]
