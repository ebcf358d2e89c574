"""`guild check`, and how a parked message shows."""

import asyncio

import pytest

from guild import Agent, Guild, NotFound, ReplayMismatch, UnknownAgent, event
from guild.admin import check as checking
from guild.admin import status, unfinished
from guild.admin.check import check
from guild.api.operations import admin_of
from guild.cli.reports.check import check_report
from guild.cli.reports.status import status_report
from guild.cli.reports.traffic import trace_report
from guild.streams.commands.worker_reads import WorkerReads
from guild.telemetry import metrics
from tests.support.guilds import spec_of
from tests.support.scripted import Go, Note, Peer, Resume, guild_of, parked, scripted
from tests.support.waiting import eventually

BOTH_CALLS = "called step(extra) where it had called wait_for(Resume)."


async def nothing():
    pass


async def waits(state, message, ctx):
    await ctx.wait_for(Resume)


async def steps_first(state, message, ctx):
    await ctx.step("extra", nothing)
    await ctx.wait_for(Resume)


async def leave_waiting(script, url, count=1):
    async with Guild.run(guild_of(script), url) as guild:
        receipts = await asyncio.gather(*(guild.send(f"main/k{n}", Go()) for n in range(count)))
        await guild.wait_idle(60)
    return receipts


async def checked(spec, url, timeout=30, **options):
    found = await check(spec, url, timeout=timeout, **options)
    return {verdict: count for verdict, count in found.counts.items() if count}, found


async def test_it_writes_nothing_and_goes_no_further_than_the_journal(redis_url, redis_server):
    ran = []

    async def step(name):
        ran.append(name)

    async def script(state, message, ctx):
        state.texts.append("begun")
        await ctx.step("before", step, "before")
        await ctx.send("peer/sent", Note())
        await ctx.ask("peer/held", Note(text="hold"))
        ran.append("code after")
        await ctx.step("after", step, "after")

    async def with_a_new_branch(state, message, ctx):
        await ctx.send("newcomer", Note())
        await asyncio.gather(script(state, message, ctx), ctx.step("beside", step, "beside"))

    await leave_waiting(script, redis_url)
    async with Guild.run(guild_of(script), redis_url, agents=["peer"]) as guild:
        await guild.send("peer/held", Resume())  # Its answer is there, and no worker has taken it.
        await eventually(lambda: _none_waits(guild))

    def dump():
        with redis_server.client() as client:
            writes = client.info("persistence")["rdb_changes_since_last_save"]
            return writes, {key: client.dump(key) for key in client.scan_iter()}

    before = dump()
    for each in (script, with_a_new_branch):
        spec = spec_of(main=scripted(each), peer=Peer, newcomer=Peer, revision=9)
        assert (await checked(spec, redis_url))[0] == {"ok": 1}
    assert dump() == before
    assert ran == ["before"]


async def _none_waits(guild):
    return not (await admin_of(guild).status()).waiting


async def test_a_guild_that_redis_lacks_is_not_declared(redis_url, redis_server):
    with pytest.raises(NotFound, match="no guild"):
        await checked(guild_of(waits), redis_url)
    assert redis_server.call("DBSIZE") == 0


async def test_mismatches_that_differ_only_by_key_are_one_finding(redis_url, monkeypatch, printed):
    def asks(text):
        async def script(state, message, ctx):
            await ctx.ask(f"peer/{ctx.message_id}", Note(text=text))

        return script

    monkeypatch.setattr(checking, "_PAGE", 2)
    await leave_waiting(asks("hold"), redis_url, 30)
    counts, found = await checked(guild_of(asks("hold on")), redis_url)
    assert counts == {"ok": 30, "parks": 30}
    (finding,) = found.findings
    assert (finding.count, len(finding.examples), found.passed) == (30, 3, False)
    text = printed(check_report(found))
    assert "parks      main  Go  30 messages" in text and "with other content" in text
    assert "Checked 60 handlers: 30 would go on, 30 would park." in text


class Deaf(Agent):
    @event
    async def other(self, message: Note, ctx):
        pass


async def returns(state, message, ctx):
    pass


async def raises(state, message, ctx):
    raise KeyError("typo")


async def hangs(state, message, ctx):
    await asyncio.sleep(3600)


class SlowStart(scripted(waits)):
    async def on_start(self):
        await asyncio.sleep(3600)


@pytest.mark.parametrize(
    ("agents", "verdict", "why"),
    [
        ({"main": scripted(steps_first)}, "parks", BOTH_CALLS),
        ({"main": scripted(returns)}, "parks", "returned where it had called wait_for(Resume)"),
        ({"main": scripted(raises)}, "parks", "failed with KeyError: 'typo', where"),
        ({"main": Deaf}, "parks", "no handler for Go"),
        ({"peer": Peer}, "unhosted", "no agent 'main'"),
        ({"main": scripted(hangs)}, "undecided", "The handler was still busy"),
        ({"main": SlowStart}, "undecided", "on_start was still busy"),
    ],
)
async def test_code_that_does_not_suit_a_waiting_handler(redis_url, agents, verdict, why):
    await leave_waiting(waits, redis_url)
    counts, found = await checked(spec_of(**agents), redis_url, 0.2 if verdict == "undecided" else 30)
    assert counts == {verdict: 1}
    assert why in found.findings[0].why and not found.passed


async def test_it_stops_trying_a_handler_that_always_hangs(redis_url, monkeypatch):
    monkeypatch.setattr(checking, "_MOST_UNDECIDED", 1)
    await leave_waiting(waits, redis_url, 20)
    counts, found = await checked(guild_of(hangs), redis_url, 0.05)
    assert counts == {"undecided": 20}
    assert "not replayed" in found.findings[0].why


async def test_agents_can_be_chosen(redis_url):
    await leave_waiting(waits, redis_url)
    assert (await checked(spec_of(peer=Peer), redis_url, agents=["peer"]))[1].passed
    with pytest.raises(UnknownAgent, match="peer"):
        await checked(spec_of(peer=Peer), redis_url, agents=["pear"])


async def test_a_handler_that_streams_and_then_waits_is_replayed(redis_url):
    async def script(state, message, ctx):
        for _ in range(300):
            await ctx.stream("x" * 1000)
        await ctx.wait_for(Resume)

    async with Guild.run(guild_of(script), redis_url) as guild:
        guild.ask_stream("main", Go())
        await eventually(lambda: _one_waits(guild))
        assert (await checked(guild_of(script), redis_url))[0] == {"ok": 1}


async def _one_waits(guild):
    return (await admin_of(guild).status()).waiting == 1


async def test_a_handler_that_finishes_meanwhile_is_not_run_from_the_top(redis_url, monkeypatch):
    ran, read_journal = [], WorkerReads.journal

    async def script(state, message, ctx):
        ran.append(message)

    await leave_waiting(waits, redis_url)

    async def finish_first(self, journal_id):
        monkeypatch.undo()
        await asyncio.to_thread(asyncio.run, finish())
        return await read_journal(self, journal_id)

    async def finish():
        async with Guild.run(guild_of(waits), redis_url) as guild:
            await guild.send("main/k0", Resume())
            await eventually(lambda: _none_waits(guild))
            await guild.wait_idle()

    monkeypatch.setattr(WorkerReads, "journal", finish_first)
    counts, found = await checked(guild_of(script), redis_url)
    assert (counts, found.passed, ran) == ({"finished": 1}, True, [])


async def test_parked_messages_show_in_status_trace_and_metrics(redis_url, printed, monkeypatch):
    first, *_ = await leave_waiting(waits, redis_url, 3)
    async with Guild.run(guild_of(steps_first), redis_url) as guild:
        await guild.send("main/k0", Resume())
        await eventually(lambda: parked(guild))
        found = await admin_of(guild).status()
        assert (found.parked, found.waiting, found.unread, found.healthy) == (1, 2, 0, False)
        text = printed(status_report(found, "test"))
        assert "parked    main/k0  Go" in text and f"{BOTH_CALLS}\n" in text
        assert "1 parked message: 1 at main." in text

        trace = printed(trace_report(await admin_of(guild).trace(first.conversation_id)))
        assert "main/k0  Go  parked" in trace and BOTH_CALLS in trace

        scrape = metrics.render(metrics.of_guild("test", found)).decode()
        assert 'guild_agent_parked{agent="main",guild="test"} 1.0' in scrape
        assert 'guild_stuck{guild="test",reason="parked"} 1.0' in scrape

        def sleeping():
            return metrics.render(metrics.of_worker("test", guild._worker)).decode()

        await eventually(lambda: 'guild_worker_sleeping{agent="main",guild="test"} 3.0' in sleeping())

        for module in (status, unfinished):
            monkeypatch.setattr(module, "MOST_RECORDS", 1)
        sampled = printed(status_report(await admin_of(guild).status(), "test"))
        assert "2 waiting handlers went unread, and may be parked." in sampled


@pytest.mark.parametrize("second_run", [steps_first, returns, raises])
async def test_the_plugin_fails_a_test_as_soon_as_a_message_parks(run_guild, second_run):
    scripts = iter([waits, second_run])

    async def script(state, message, ctx):
        await next(scripts)(state, message, ctx)

    with pytest.raises(ReplayMismatch, match=r"where it had called wait_for\(Resume\)"):
        options = {"replay": True, "may_raise": KeyError, "settings": {"attempts": 1}}
        async with asyncio.timeout(30), run_guild(guild_of(script), **options) as guild:
            await guild.send("main", Go())
            await guild.send("main", Resume())
            await asyncio.Event().wait()
