"""What the books must say after a set of orders. No I/O."""

from collections import Counter, defaultdict

_COLUMNS = ("balance", "turnover", "receipts")

# A race may also ask, but an enquiry counts itself.
_CAUSED = {"journal": 3, "slow": 3, "request": 2, "wait": 2, "race": 4}


def messages_in(order):
    """How many messages an order is, with all that it causes."""
    return 1 + _CAUSED.get(order.way, len(order.route))


class Model:
    def __init__(self):
        self.accepted = defaultdict(list)
        self.messages = 0
        self._at_risk = set()

    def accept(self, payer, order, *, at_risk):
        """`at_risk` says that a failover may lose it, with all that it causes."""
        self.accepted[payer].append(order)
        self.messages += messages_in(order)
        if at_risk:
            self._at_risk.add((payer, order.number))

    def lost(self, books):
        """The accepted orders, as payer and number, that their accounts never saw."""
        missing = set()
        for payer, orders in self.accepted.items():
            kept = books[f"account/{payer}"]
            for gap in (*kept.gaps, (kept.next_order, len(orders))):
                missing |= {(payer, number) for number in range(*gap)}
        return missing

    def audit(self, books, handled):
        """All that is wrong with the books, by instance, and with the count of handled messages."""
        problems, lost = [], self.lost(books)
        if total := sum(each.balance for each in books.values()):
            problems.append(f"money: the balances add up to {total}, not 0")
        if unexcused := sorted(lost - self._at_risk):
            problems.append(f"loss: {len(unexcused)} accepted orders are gone, such as {unexcused[:5]}")

        expected, messages = defaultdict(Counter), sum(each.enquiries - each.taken for each in books.values())
        for payer, orders in self.accepted.items():
            for order in orders:
                if (payer, order.number) not in lost:
                    _book(expected, payer, order)
                    messages += messages_in(order)
        if handled != messages:
            problems.append(f"once: {handled} messages were handled, not {messages}")
        for name, kept in books.items():
            problems += kept.disorder
            for column in _COLUMNS:
                if excess := getattr(kept, column) - expected[name][column]:
                    problems.append(f"once: the {column} of {name} is off by {excess}")
        return problems


def _book(books, payer, order):
    agent = "savings" if order.way in ("publish", "ask", "request", "wait", "race") else "account"
    books[f"account/{payer}"]["balance"] -= order.amount
    books[f"{agent}/{order.route[-1]}"]["balance"] += order.amount
    for account in order.route:
        books[f"{agent}/{account}"]["turnover"] += order.amount
    if order.way in ("ask", "request", "wait"):
        books[f"account/{payer}"]["receipts"] += order.amount
    elif order.way == "race":
        books[f"account/{payer}"]["receipts"] += order.amount - 2
