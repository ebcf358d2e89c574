"""A handler whose calls run side by side, under `asyncio.gather`, `TaskGroup` or `asyncio.wait`."""

import asyncio

import pytest

from guild import AskTimeout, Guild
from tests.support.scripted import Go, Note, Resume, across_a_restart, guild_of, leftovers, notes
from tests.support.waiting import eventually


async def in_a_group(*branches):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(branch) for branch in branches]
    return [task.result() for task in tasks]


@pytest.fixture(params=[asyncio.gather, in_a_group], ids=["gather", "TaskGroup"])
def together(request):
    return request.param


async def test_every_kind_of_call_runs_side_by_side(url, together):
    async def script(state, message, ctx):
        asked, stepped, _, noted, said, _ = await together(
            ctx.ask("peer", Note(text="a"), expect=Note),
            ctx.step("add", lambda: 1 + 1),
            ctx.sleep(0.01),
            ctx.wait_for(Note),
            ctx.ask_user("Well?", user_id="ann"),
            ctx.flush(),
        )
        return [asked.text, stepped, noted.text, said]

    async with Guild.run(guild_of(script), url) as guild:
        answer = guild.ask_stream("main", Go())
        (question,) = await eventually(guild.user("ann").questions)
        await guild.user("ann").answer(question.id, "fine")
        await guild.send("main", Note(text="b"))
        assert await answer.result() == ["A", 2, "b", "fine"]


async def test_branches_repeat_nothing_after_a_restart(redis_url, together):
    ran = []

    async def script(state, message, ctx):
        async def branch(name):
            answer = await ctx.ask("peer", Note(text=name), expect=Note)
            await ctx.step(name, ran.append, name)
            await ctx.send("peer", Note(text=f"{name} done"))
            return answer.text

        *answers, _ = await together(*map(branch, "abc"), ctx.wait_for(Resume))
        return answers

    spec = guild_of(script)
    assert await across_a_restart(spec, redis_url) == ["A", "B", "C"]
    async with Guild.run(spec, redis_url) as guild:
        await guild.wait_idle()
        assert sorted(await notes(guild)) == ["a", "a done", "b", "b done", "c", "c done"]
    assert sorted(ran) == ["a", "b", "c"]
    assert not leftovers(redis_url)


async def test_results_are_replayed_in_the_order_they_first_came(redis_url, together):
    async def script(state, message, ctx):
        async def branch(name):
            state.texts.append((await ctx.ask(f"peer/{name}", Note(text=f"hold {name}"), expect=Note)).text)

        await together(*map(branch, "abc"))
        await ctx.wait_for(Resume)
        return state.texts

    async def answer_out_of_order(client):
        for name in "cab":
            await client.send(f"peer/{name}", Resume())
            await client.wait_idle()

    answer = await across_a_restart(guild_of(script), redis_url, before=answer_out_of_order)
    assert answer == ["HOLD C", "HOLD A", "HOLD B"]


@pytest.mark.parametrize("pause", ["ask", "step", "flush"])
async def test_each_branch_gets_the_same_uuids_after_a_restart(redis_url, together, pause):
    runs = []

    async def script(state, message, ctx):
        async def branch(name):
            first = ctx.uuid()
            match pause:
                case "ask":
                    await ctx.ask("peer", Note(text=name))
                case "step":
                    await ctx.step(name, str, name)
                case "flush":
                    await ctx.flush()
            return first, ctx.uuid()

        runs.append(await together(branch("a"), branch("b")))
        await ctx.wait_for(Resume)

    await across_a_restart(guild_of(script), redis_url)
    assert runs == [runs[0]] * 2


async def test_branches_do_not_swap_their_messages_after_a_restart(redis_url, together):
    async def script(state, message, ctx):
        async def left():
            await ctx.ask("peer", Note())
            return await ctx.wait_for(Note, match=lambda note: note.text == "left")

        taken = await together(left(), ctx.wait_for(Note, match=lambda note: note.text == "right"))
        await ctx.wait_for(Resume)
        return [note.text for note in taken]

    async def send_both(client):
        await client.send("main", Note(text="left"))
        await client.send("main", Note(text="right"))

    assert await across_a_restart(guild_of(script), redis_url, before=send_both) == ["left", "right"]


async def test_branches_do_not_swap_their_sleeps_after_a_restart(redis_url):
    async def script(state, message, ctx):
        async def nap():
            await ctx.ask("peer", Note())
            await ctx.sleep(0)
            state.texts.append("napped")
            await ctx.flush()

        async def hibernate():
            await ctx.sleep(3600)
            state.texts.append("woke an hour early")

        tasks = [asyncio.create_task(nap()), asyncio.create_task(hibernate())]
        await ctx.wait_for(Resume)
        await ctx.ask("peer", Note(text="last"))
        for task in tasks:
            task.cancel()
        return state.texts

    async def napped(client):
        await eventually(lambda: notes(client, "main"))

    assert await across_a_restart(guild_of(script), redis_url, before=napped) == ["napped"]


async def test_the_loser_of_a_race_stays_the_loser_after_a_restart(redis_url):
    async def script(state, message, ctx):
        tasks = [asyncio.create_task(ctx.ask("peer/" + text, Note(text=text))) for text in ("hold", "quick")]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        winners = sorted(task.result()["text"] for task in done)
        await ctx.wait_for(Resume)
        return winners

    async def answer_late(client):
        await client.send("peer/hold", Resume())

    assert await across_a_restart(guild_of(script), redis_url, before=answer_late) == ["QUICK"]


async def test_a_retry_repeats_only_the_branch_that_failed(url, together):
    ran = []

    async def script(state, message, ctx):
        other_done = asyncio.Event()

        async def sound():
            await ctx.step("sound", ran.append, "sound")
            other_done.set()

        async def flaky():
            ran.append("flaky")
            await other_done.wait()
            if ctx.attempt == 1:
                raise ConnectionError

        await together(sound(), ctx.step("flaky", flaky))
        return ctx.attempt

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        assert await guild.ask("main", Go()) == 2
    assert sorted(ran) == ["flaky", "flaky", "sound"]


async def test_a_step_never_runs_beside_itself_when_its_sibling_fails(url, together):
    running, most = [], []

    async def script(state, message, ctx):
        started = asyncio.Event()

        async def slow():
            running.append(ctx.attempt)
            most.append(len(running))
            started.set()
            try:
                await asyncio.sleep(0.3)
            finally:
                running.pop()

        async def flaky():
            if ctx.attempt == 1:
                await started.wait()
                raise ConnectionError

        await together(ctx.step("slow", slow), ctx.step("flaky", flaky))

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        await guild.ask("main", Go())
    assert max(most) == 1


async def test_a_branch_that_still_waits_ends_with_its_handler(url):
    branches = []

    async def script(state, message, ctx):
        branches.append(asyncio.create_task(ctx.ask_user("Well?", user_id="ann")))
        await asyncio.gather(branches[-1], ctx.wait_for(Resume, timeout=0.05))

    async with Guild.run(guild_of(script), url) as guild:
        await guild.send("main", Go())
        await eventually(guild.dead_letters)
        assert await guild.user("ann").questions() == []
        await eventually(lambda: all(branch.done() for branch in branches), 3)


async def test_a_guild_is_not_idle_between_the_steps_of_a_branch(url):
    ran = []

    async def script(state, message, ctx):
        async def work():
            for number in range(30):
                await ctx.step(str(number), ran.append, number)

        await asyncio.gather(ctx.wait_for(Resume), work())

    async with Guild.run(guild_of(script), url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
        assert len(ran) == 30


async def test_wait_for_times_out_while_it_searches_a_long_queue(redis_url):
    async def script(state, message, ctx):
        if not message.text:
            await ctx.wait_for(Resume)
            with pytest.raises(AskTimeout):
                await ctx.wait_for(Note, timeout=0)
            return "timed out"
        return None

    async with Guild.run(guild_of(script, settings={"read_ahead": 2}), redis_url) as guild:
        answer = guild.ask_stream("main", Go(), timeout=15)
        await asyncio.gather(*(guild.send("main", Go(text="queued")) for _ in range(3000)))
        await guild.send("main", Resume())
        assert await answer.result() == "timed out"


async def test_a_cancelled_wait_leaves_its_message_in_the_queue(url):
    async def script(state, message, ctx):
        if message.text:
            return state.texts.append(message.text)
        await ctx.wait_for(Note)
        waits = [asyncio.create_task(ctx.wait_for(cls)) for cls in (Go, Resume)]
        done, (loser,) = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        return state.texts.append(type(done.pop().result()).__name__)

    async with Guild.run(guild_of(script), url) as guild:
        for message in (Go(), Resume(), Go(text="still here"), Note()):
            await guild.send("main", message)
        await guild.wait_idle()
        assert await notes(guild, "main") == ["Resume", "still here"]


async def test_the_handler_goes_on_only_once_a_cancelled_step_has_unwound(url):
    started, events = asyncio.Event(), []

    async def slow():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            events.append("unwound")

    async def script(state, message, ctx):
        loser = asyncio.create_task(ctx.step("slow", slow))
        await ctx.step("quick", started.wait)
        loser.cancel()
        await asyncio.wait([loser])
        events.append("went on")

    async with Guild.run(guild_of(script), url) as guild:
        await guild.ask("main", Go())
    assert events == ["unwound", "went on"]


@pytest.mark.parametrize("same_function", [False, True])
async def test_a_task_that_only_one_run_starts_does_not_swap_the_results_of_others(redis_url, same_function):
    cache = []

    async def script(state, message, ctx):
        async def get(text):
            return text and (await ctx.wait_for(Note, match=lambda note: note.text == text)).text

        if not cache:
            cache.extend(await asyncio.gather(get("") if same_function else asyncio.sleep(0)))
        taken = await asyncio.gather(get("left"), get("right"))
        await ctx.wait_for(Resume)
        return taken

    async def send_both(client):
        await client.send("main", Note(text="left"))
        await client.send("main", Note(text="right"))

    async def lose_the_cache(client):
        cache.clear()

    cache.append("warm")
    answer = await across_a_restart(guild_of(script), redis_url, before=send_both, between=lose_the_cache)
    assert answer == ["left", "right"]


@pytest.mark.parametrize("given_as", [list, iter])
async def test_as_completed_keeps_each_result_with_its_coroutine(redis_url, given_as):
    names = list("abcdefgh")

    async def script(state, message, ctx):
        async def vote(name):
            return name, (await ctx.wait_for(Note, match=lambda note: note.text == name)).text

        votes = [await each for each in asyncio.as_completed(given_as([vote(name) for name in names]))]
        await ctx.wait_for(Resume)
        return votes

    async def send_all(client):
        for name in names:
            await client.send("main", Note(text=name))

    assert await across_a_restart(guild_of(script), redis_url, before=send_all) == [[n, n] for n in names]


@pytest.mark.parametrize("fails", ["a sibling", "the handler", "the handler, which then awaits the task"])
async def test_a_retry_need_not_repeat_what_a_task_did_because_of_the_error(url, fails):
    async def script(state, message, ctx):
        async def flaky():
            await ctx.flush()
            if ctx.attempt == 1:
                raise ConnectionError

        async def tidy():
            try:
                await ctx.sleep(0.2)
            except asyncio.CancelledError:
                if "awaits" not in fails:
                    await ctx.step("undo", int)
                raise
            await ctx.step("late", int)

        if "awaits" in fails:
            task = asyncio.create_task(tidy())
            try:
                await flaky()
            except ConnectionError:
                await task
                raise
            task.cancel()
        else:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(tidy())
                if fails == "a sibling":
                    tasks.create_task(flaky())
                else:
                    await flaky()
        return ctx.attempt

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        assert await guild.ask("main", Go(), timeout=10) == 2
