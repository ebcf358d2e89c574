"""Which worker should own which partition."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from guild import AgentInfo, WorkerInfo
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
