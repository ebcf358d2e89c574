"""What must be true of the bank's ledger, and of the guild's own books, once every order has finished."""

from bisect import bisect_left
from collections import Counter, defaultdict

from tests.faults.orders.bank import LIMITED, UNDOES
from tests.faults.orders.plan import fate, item_of

_SHIPPED = ["placed", "reserved", "charged", "settled", "shipped"]
_UNDONE = ["recalled", "refunded", "released"]


def audit(plan, ledger, histories, cancelled, sold):
    """The problems, and how many orders ended in each way. `histories` has all that must have ended."""
    problems, endings, rows_of = [], Counter(), defaultdict(list)
    for row in ledger:
        rows_of[row["order"]].append(row)
    shipped = Counter()
    for order in sorted({*histories, *rows_of}, key=int):
        rows, history = rows_of[order], histories.get(order, [])
        keys = {
            what: [row["key"] for row in rows if row["what"] == what and row["acted"]]
            for what in (*UNDOES, *UNDOES.values())
        }
        standing = [what for undo, what in UNDOES.items() if set(keys[what]) - set(keys[undo])]
        found = [f"once: {len(each)} times {what}" for what, each in keys.items() if len(each) > 1]
        if len(standing) == len(UNDOES):
            endings["shipped"] += 1
            shipped[item_of(order)] += 1
            if (destiny := fate(plan.seed, order)) != "good":
                found.append(f"fate: shipped although {destiny}")
            if history != _SHIPPED:
                found.append(f"books: shipped, with the history {history}")
        elif standing:
            found.append(f"undo: left with only {standing}")
        else:
            reached = [what for what in UNDOES.values() if keys[what]]
            why = _why_undone(plan, order, rows, cancelled)
            endings[f"{why}, undone after {reached[-1]}" if reached else f"{why}, nothing done"] += 1
            if why is None:
                found.append("fate: not shipped, for no reason")
            if not _is_undone(history):
                found.append(f"books: undone, with the history {history}")
        problems += [f"{each} (order {order})" for each in found]
    if +Counter(sold) != shipped:
        problems.append(
            f"books: {sum(sold.values())} items count as sold, and {shipped.total()} were shipped"
        )
    rate, concurrency = peaks(plan, ledger)
    if rate > plan.rate:
        problems.append(f"rate: {rate} calls in {plan.period} s")
    if concurrency > plan.concurrency:
        problems.append(f"concurrency: {concurrency} calls at once")
    return problems, endings


def peaks(plan, ledger):
    """The most calls in any period, and at any moment."""
    calls = [row for row in ledger if row["what"] in LIMITED]
    times = sorted(row["at"] for row in calls)
    rates = (bisect_left(times, at + plan.period) - first for first, at in enumerate(times))
    return max(rates, default=0), max((row["open"] for row in calls), default=0)


def _why_undone(plan, order, rows, cancelled):
    """Or a shop that undid every order would pass."""
    if order in cancelled:
        return "cancelled"
    if (destiny := fate(plan.seed, order)) != "good":
        return destiny
    at = {row["what"]: row["at"] for row in rows if row.get("acted", True)}
    if "charge" in at and at.get("answer", 0) - at["charge"] > plan.settle_within:
        return "answered too late"
    return None


def _is_undone(history):
    """Whether the compensations came once each, newest first. An order that never began has none."""
    undone = [each for each in history if each in _UNDONE]
    return not history or (bool(undone) and history[-len(undone) :] == _UNDONE[-len(undone) :])
