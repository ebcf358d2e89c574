"""Brings each case of `waits` to its wait, lets it go on, and says how it must end."""

from pathlib import Path
from typing import NamedTuple

from tests.builtin.scripted_model import Status, calls, says
from tests.released.format_1 import outside
from tests.released.format_1.waits import CASES, NAP, Begin, Resume
from tests.support.waiting import eventually

FILE = Path(__file__).with_name("guild.yaml")
META = "guild:{sample}:meta"


class Ending(NamedTuple):
    notes: list[str]
    sent: list[str] = []
    """All that the case's peer got."""
    steps: list[str] = []
    """The steps that run after the wait. Any other has its result in the journal."""


PARCEL = "Parcel(due=datetime.date(2030, 1, 2), sizes=(1, 2))"
ENDINGS = {
    "ask": Ending(["FIRST", "HOLD"], ["first", "between", "hold"]),
    "agree": Ending(["agreed", "AGREE"], ["agree"]),
    "deferred": Ending(["at last"], ["defer"]),
    "reply_to": Ending(["heard HOLD"], ["hold"]),
    "gather": Ending(["gather-quick: HOLD", "gather: HOLD", "[]"], ["hold"]),
    "failed_asks": Ending(["Refused", "RemoteError", "AskTimeout", "resumed"]),
    "sleep": Ending(["True"], ["dozed"]),
    "wait_for": Ending(["early", "resumed"]),
    "ask_user": Ending(["yes"]),
    "flush": Ending(["before", "resumed"], ["flushed", "with the wait", "after"]),
    "ids": Ending(["True"]),
    "step_results": Ending(
        ["Parcel", "Parcel", "Note", "TextPart", "dict", PARCEL, "plain", "{'a': [1.5, None]}"]
    ),
    "step_errors": Ending(["resumed"]),
    "branches": Ending(["TWO", "HOLD"], ["hold"], ["after the ask"]),
    "open_race": Ending(["resumed"]),
    "won_race": Ending(["WINNER", "resumed"], ["winner"]),
    "retry": Ending(["resumed", "2"], ["release"]),
    "clean_up": Ending(["resumed", "2"], ["release"], ["connect"]),
    "model_error": Ending(["ModelError, overloaded: True"]),
    "model_tool": Ending(["Looking.\n\nFound."], ["hold"]),
    "step_cut_off": Ending(["answered", "heard queued behind"], ["before"], ["hang"]),
}


async def begin(guild, model):
    """Afterwards one step hangs, so the guild is not idle until the outside is mended."""
    model.will(
        Status(400, "overloaded"), calls(("peer_model_tool_answer", {"text": "hold"}), saying="Looking.")
    )
    for case in CASES:
        await guild.send(f"waiter/{case}", Begin())
        if case != "step_cut_off":
            await guild.wait_idle()
        # These set short timers, for which `wait_idle` does not wait.
        if case in ("failed_asks", "sleep", "retry"):
            await eventually(lambda case=case: _is_past_its_timer(guild, case), 30)
            await guild.wait_idle()
    await eventually(lambda: outside.steps_run("hanging"), 30)


async def _is_past_its_timer(guild, case):
    if case == "retry":
        return outside.steps_run(case).count("connect") == 2
    if case == "sleep":
        return await texts(guild, "peer/sleep")
    return "AskTimeout" in await texts(guild, f"waiter/{case}")


def end_the_nap(redis, meta=META):
    redis.hincrby(meta, "skew", int(NAP.total_seconds() * 1000))


async def finish(guild, model):
    """Give every case what it waits for. The caller has mended the outside and ended the nap."""
    model.will(says("Found."))
    for case in CASES:
        await guild.send(f"waiter/{case}", Resume())
        await guild.send(f"peer/{case}", Resume())
        for question in await guild.user(case).questions():
            await guild.user(case).answer(question.id, "yes")

    async def past_their_timers():
        assert await texts(guild, "waiter/sleep")
        assert "2" in await texts(guild, "waiter/clean_up")
        return True

    await eventually(past_their_timers, 30)
    await guild.wait_idle()


async def endings(guild, steps_before=None):
    """How each case has ended, leaving out the steps that it had run before."""
    return {
        case: Ending(
            await texts(guild, f"waiter/{case}"),
            await texts(guild, f"peer/{case}"),
            outside.steps_run(case)[len((steps_before or {}).get(case, ())) :],
        )
        for case in CASES
    }


async def texts(guild, agent):
    return (await guild.state(agent) or {}).get("texts", [])
