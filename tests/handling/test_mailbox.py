"""The queue of one instance."""

from guild.handling.mailbox import Delivery, Mailbox


def test_a_mailbox_keeps_inbox_order_through_spills_and_rewinds():
    first, second, third = (Delivery(entry_id, "k", {}, b"") for entry_id in (b"5-9", b"5-10", b"6-0"))
    mailbox = Mailbox([b"5-10", b"5-11", third, b"7-0"])
    assert mailbox.next_spilled(3) == [b"5-10", b"5-11"]
    assert mailbox.fill({b"5-10": second, b"5-11": None}) == [second]
    mailbox.put_back([first])
    assert list(mailbox) == [first, second, third, b"7-0"]
    assert mailbox.after(b"5-10") == [b"7-0", third]
