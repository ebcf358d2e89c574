"""The commands, run in a thread of this process against a guild that the test hosts."""

import asyncio
import json
import signal
import sys

import pytest

from guild import Guild
from guild.cli import logs, main, output
from guild.cli.reports.layout import duration
from tests.admin import shop
from tests.admin.shop import PATIENT, Charge, Note, Order
from tests.support.processes import GuildProcess
from tests.support.waiting import eventually

HOSTILE = "\x1b[2J[bold]red[/bold]\nunhosted  forged"


@pytest.fixture
def url(redis_url):
    return redis_url


@pytest.fixture
def run(url, capsys, monkeypatch):
    """Gives a command's output, having checked its exit code."""
    monkeypatch.setenv("GUILD_URL", url)
    monkeypatch.setattr(logs, "configure", lambda _: None)

    def call():
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0

    async def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["guild", *map(str, arguments)])
        capsys.readouterr()
        ended, (out, err) = await asyncio.to_thread(call), capsys.readouterr()
        assert ended == code, out + err
        return out + err if code else out

    yield run
    output.console.cache_clear()


async def test_from_a_broken_handler_to_the_retried_dead_letter(guild, run, outage):
    conversation = (await guild.send("checkout", Order(id="1", outage=outage))).conversation_id
    await guild.wait_idle()

    assert "1 dead letter: guild dead shop" in await run("status", "shop", "--check")
    (letter,) = json.loads(await run("dead", "shop", "--json"))
    assert (letter["agent"], letter["conversation_id"]) == ("cards/1", conversation)
    assert await run("dead", "shop") == await run("dead", "list", "shop")
    assert '"id": "1"' in await run("dead", "show", "shop", letter["id"])
    trace = await run("trace", "shop", conversation)
    assert "└─ cards/1  Charge  dead" in trace
    assert trace.count("ConnectionError: the card service is down") == 3
    assert f"dead letter {letter['id']}" in trace

    outage.unlink()
    assert await run("dead", "shop", "retry", letter["id"]) == "Retried 1 dead letter.\n"
    await guild.wait_idle()
    assert "cards/1  Charge  ok" in await run("trace", "shop", conversation)
    assert await run("dead", "shop") == "There are no dead letters.\n"
    assert "no dead letter" in await run("dead", "retry", "shop", letter["id"], code=1)


async def test_a_dead_letter_is_resumed(guild, run, outage):
    await guild.send("checkout", Order(id="1", outage=outage))
    await guild.wait_idle()
    outage.unlink()
    assert await run("dead", "retry", "shop", "--all", "--resume") == "Resumed 1 dead letter.\n"
    await guild.wait_idle()
    assert await run("dead", "shop") == "There are no dead letters.\n"


async def test_all_is_narrowed_by_filters_and_ends_though_letters_die_again(url, run, outage):
    async with Guild.run(shop.spec(attempts=1), url) as guild:
        for number in range(3):
            await guild.send(f"cards/{number}", Charge(id="1", outage=outage))
        await guild.send("mail", Order(id="no handler takes this"))
        await guild.wait_idle()

        ids = [letter.id for letter in await guild.dead_letters()]
        first = json.loads(await run("dead", "shop", "--limit", 2, "--json"))
        rest = json.loads(await run("dead", "shop", "--after", ids[1], "--json"))
        assert (len(first), [letter["id"] for letter in first + rest]) == (2, ids)
        assert "not the id of a dead letter" in await run("dead", "shop", "--after", "x", code=2)
        assert "Give either" in await run("dead", "discard", "shop", code=2)
        assert await run("dead", "retry", "shop", "--all") == "Retried 4 dead letters.\n"
        await guild.wait_idle()
        assert (
            await run("dead", "discard", "shop", "--all", "--agent", "cards") == "Discarded 3 dead letters.\n"
        )
        assert [letter.reason for letter in await guild.dead_letters()] == ["no_handler"]


async def test_a_retry_in_a_cancelled_conversation_is_refused(guild, run):
    receipt = await guild.send("mail", Order(id="no handler takes this"))
    await guild.wait_idle()
    await guild.cancel(receipt.conversation_id)
    said = await run("dead", "retry", "shop", "--all", code=1)
    assert "Retried 0 dead letters." in said
    assert "its conversation was cancelled. It is still kept." in said
    assert len(await guild.dead_letters()) == 1


async def test_an_unreadable_letter_does_not_stop_the_others(guild, run, redis_server):
    redis_server.call("XADD", "guild:{shop}:inbox:mail:0", "*", "not", "ours")
    await guild.send("mail", Order(id="no handler takes this"))
    await guild.wait_idle()
    said = await run("dead", "retry", "shop", "--all", code=1)
    assert "Retried 1 dead letter." in said
    assert "cannot be read" in said


async def test_check_fails_on_a_retry_and_hostile_text_stays_text(url, run, outage):
    async with Guild.run(shop.spec(**PATIENT), url) as guild:
        receipt = await guild.send(f"cards/{HOSTILE}", Charge(id="1", outage=outage, note=HOSTILE))
        await guild.send(f"mail/{HOSTILE}", Order(id=HOSTILE))

        async def both_failed():
            found = json.loads(await run("status", "shop", "--json"))
            return found["stuck"] and found["dead_letters"]

        await eventually(both_failed, 30)
        for said in (
            await run("status", "shop", "--check", code=1),
            await run("tail", "shop", "--no-follow", "--failures"),
            await run("trace", "shop", receipt.conversation_id),
            await run("dead", "shop"),
            await run("dead", "show", "shop", (await guild.dead_letters())[0].id),
        ):
            assert "\\x1b[2J[bold]red[/bold]" in said
            assert "\x1b" not in said
            assert "\nunhosted" not in said


async def test_cancel(guild, run):
    conversation = (await guild.send("refunds/9", Order(id="9"))).conversation_id
    await guild.wait_idle()
    assert "Found 3 unfinished messages." in await run("cancel", "shop", conversation)
    await guild.wait_idle()
    assert "Nothing is stuck." in await run("status", "shop")
    assert "check the id" in await run("cancel", "shop", "mistyped")


async def test_remove_refuses_an_inbox_with_messages_unless_forced(url, run):
    async with Guild.connect(shop.spec(), url) as guild:
        await guild.send("mail", Note())
        assert "--force" in await run("remove", "shop", "mail", code=1)
        assert "Did you mean 'mail'?" in await run("remove", "shop", "mali", code=2)
        await run("remove", "shop", "cards")
        await run("remove", "shop", "mail", "--force")
        assert not {"cards", "mail"} & (await guild.directory()).agents.keys()
        assert [letter.reason for letter in await guild.dead_letters()] == ["unknown_agent"]


async def test_a_file_that_is_ahead_of_the_guild_adds_nothing_to_it(run, tmp_path):
    file = tmp_path / "shop.yaml"
    file.write_text("id: shop\nagents:\n  - {id: mail, class_name: tests.admin.shop.Mail}\n")
    assert "unhosted  mail" in await run("status", file)
    file.write_text(file.read_text() + "  - {id: cards, class_name: tests.admin.shop.Cards}\n")
    assert "cards" not in await run("status", file)


async def test_doctor_exits_with_1_only_for_a_failed_check(run, url):
    assert "appendonly yes" in await run("doctor", "shop")
    said = await run("doctor", "shop", "--url", url.replace("://", "://no:body@"), code=1)
    assert said.startswith("failed   server")


async def test_bad_calls(guild, run):
    assert "not an outcome" in await run("tail", "shop", "--outcome", "fine", code=2)
    assert "Use one of them" in await run("status", "shop", "--watch", "--check", code=2)
    assert "no guild 'shpo'" in await run("status", "shpo", code=1)


@pytest.mark.parametrize(
    ("command", "shows"),
    [(["tail", "--agent", "mail"], '"agent": "mail/{}"'), (["status", "--watch"], '"handled": {}')],
)
async def test_following_commands_print_json_lines_until_interrupted(guild, url, command, shows):
    with GuildProcess(*command, "shop", "--json", url=url) as process:
        for number in (1, 2):
            await guild.send(f"mail/{number}", Note())
            await asyncio.to_thread(process.wait_for_output, shows.format(number))
        process.signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait) == 130
        assert all(json.loads(line) for line in process.stdout.splitlines())
        assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (-1, "0ms"),
        (0.25, "250ms"),
        (1.26, "1.3s"),
        (42, "42s"),
        (59.7, "1m"),
        (3500, "58m 20s"),
        (7500, "2h 5m"),
        (90000, "1d 1h"),
    ],
)
def test_durations(seconds, text):
    assert duration(seconds) == text
