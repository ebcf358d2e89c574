"""When a message is tried again, and when a conversation has run too long."""

from guild import Refused, Settings
from guild.handling.policies import Budget, retry_pause
from guild.outbound.batch import new_head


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
