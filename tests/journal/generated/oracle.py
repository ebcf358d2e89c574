"""Judges what became of one handler. It knows nothing of journals, turns or replay.

A handler writes all that it sees and does into its *history*, and its state and its messages carry a *stamp*
that names the history so far. The rule is that what has been committed is never rewritten: each stamp that
reached Redis names a beginning of the final history. Only a failed attempt may depart from that, and only at
its failure. The sends, requests, steps and taken messages must then be those that the histories tell of.
"""

from collections import Counter
from typing import NamedTuple


class Event(NamedTuple):
    label: str
    verb: str
    value: str = ""

    def __str__(self):
        return " ".join(self).strip()


class Case:
    """One handler, and the evidence about it. It lives in the test's memory, which no restart wipes."""

    def __init__(self, key, program):
        self.key, self.program = key, program
        self.histories = [()]
        self._numbers = {}
        self.committed = set()
        """The numbers of the histories whose stamps have reached Redis."""
        self.results = {}
        """For each step, the first of its results that reached Redis."""
        self.step_runs = Counter()
        self.runs = self.events = 0
        self.ended = False
        self.faults = []
        self.final = ()
        self.spare = []
        """The notes that no `wait_for` took, and that were handled afterwards."""
        self.received = Counter()
        """The sends, requests and questions that arrived, by label."""

    def extend(self, number, event):
        """The number of the history that is one event longer."""
        self.events += 1
        if (number, event) not in self._numbers:
            self._numbers[number, event] = len(self.histories)
            self.histories.append((*self.histories[number], event))
        return self._numbers[number, event]

    def start_step(self, label):
        """Returns a result that no other run of any step has."""
        if label in self.results:
            self.faults.append(f"{label} ran again, though its result had been committed.")
        self.step_runs[label] += 1
        return f"result~{self.key}~{label}~{self.step_runs[label]}~"


def judge(case):
    """All that is wrong, in sentences."""
    if not (case.final and case.final[-1].verb == "returned"):
        return case.faults or ["It never ended."]
    committed = [case.histories[number] for number in sorted(case.committed)]
    failed = {event for history in committed for event in history}.difference(case.final)
    # Withdrawing a question and taking a note are committed with no stamp that tells of them.
    way_out = {
        event for history in case.histories if any(map(_is_failure, history)) for event in history[-1:]
    }
    failed |= {event for event in way_out if event.verb in ("cancelled", "gave")}.difference(case.final)
    checks = _rewritten(case, committed), _arrivals(case, failed), _values(case), _notes(case, failed)
    return [*case.faults, *(fault for check in checks for fault in check)]


def _is_failure(event):
    return (event.verb, event.value) == ("raised", "Flaky")


def _rewritten(case, committed):
    for history in committed:
        for place, (then, now) in enumerate(zip(history, case.final, strict=False)):
            if then != now:
                if not _is_failure(then):
                    yield f"Event {place} was committed as '{then}', and ended up as '{now}'."
                    return
                break


def _arrivals(case, failed):
    """`failed` has the events that only failed attempts committed."""
    final = {(event.label, event.verb) for event in case.final}
    made = {event.label for event in (*case.final, *failed) if event.verb in ("sent", "called")}
    for label, times in case.received.items():
        # A question that a failed attempt withdrew is put again.
        if times > 1 and Event(label, "cancelled") not in (failed if label.startswith("ask_user") else ()):
            yield f"{label} arrived {times} times."
        if label.partition("/")[0] not in made:
            yield f"{label} arrived, and the handler never made it."
    for label in made - case.received.keys():
        sent = label.startswith("send")
        if sent or (label.startswith("ask") and (label, "gave") in final):
            yield f"{label} never arrived."


def _values(case):
    for label, verb, value in case.final:
        # An error is committed with the next checkpoint, and the handler may end before it makes one.
        committed = case.results.get(label, value if verb == "raised" else None)
        if value.startswith("result") and value != committed:
            yield f"{label} {verb} {value}, but {committed} was committed."
        if (
            verb == "gave"
            and label.startswith(("ask", "wait_for"))
            and value != label
            and "/shared" not in value
        ):
            yield f"{label} got what was meant for {value}."
        answered = (verb, value) == ("called", "agrees") and Event(label, "gave", label) in case.final
        if answered and (times := case.final.count(Event(label, "agreed"))) != 1:
            yield f"{label} heard of {times} agreements."


def _notes(case, failed):
    def taken(events):
        return [e.value for e in events if e.label.startswith("wait_for") and e.verb == "gave"]

    posted = {event.value for event in (*case.final, *failed) if event.verb == "posted"}
    handled = Counter([*taken(case.final), *case.spare])
    for note in posted | handled.keys():
        if handled[note] > (note in posted):
            yield f"The note {note} was handled {handled[note]} times."
        elif not handled[note] and note not in taken(failed):
            yield f"The note {note} was lost."
