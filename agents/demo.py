"""What `make run` shows: the support desk on two worker processes, with two customers and a manager."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from guild import Guild, GuildError, User

FILE = os.path.relpath(Path(__file__).parents[1] / "config" / "support.yaml")
PROGRAM = os.path.relpath(Path(sys.executable).with_name("guild"))
COMMAND = (sys.executable, "-m", "guild")
WORKERS = 2


async def play(guild: Guild) -> None:
    alice, bob, manager = guild.user("alice"), guild.user("bob"), guild.user("manager")
    await start_afresh(guild, manager, [alice, bob])

    await turn(alice, "What have I ordered?")
    await turn(bob, "Where is order 1003?")
    await turn(alice, "Please refund order 1002.")
    await guild.wait_idle()
    question = (await manager.questions())[-1]
    show("to manager", question.text)

    await turn(alice, "While I wait, what is on my bill?")
    show("manager", "yes")
    await manager.answer(question.id, True)
    await guild.wait_idle()
    show("to alice", (await alice.history())[-1].text)
    await turn(bob, "And what is on my bill?")


async def start_afresh(guild: Guild, manager: User, customers: list[User]) -> None:
    """The desk remembers the last run, down to a refund that was still waiting when it was stopped."""
    await guild.wait_idle()
    for question in await manager.questions():
        if any(f" to {customer.id} " in question.text for customer in customers):
            await manager.answer(question.id, False)
    await guild.wait_idle()
    for customer in customers:
        await customer.forget()
        for refund in [each async for each in guild.instances("refund", prefix=f"{customer.id}/")]:
            await guild.delete(refund)


async def turn(user: User, text: str) -> None:
    print()
    show(user.id, text)
    show(f"to {user.id}", (await user.ask(text)).text)


def show(speaker: str, text: str) -> None:
    print(f"{speaker:>10}: {text}".replace("\n", "\n" + " " * 12), flush=True)


async def chat() -> None:
    print("\nYour turn. To approve a large refund, be the manager in another terminal:")
    print(f"    {PROGRAM} chat {FILE} --user manager\n")
    # From here on Ctrl-C belongs to the chat, where it cancels a turn.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)
    async with child("chat", FILE, "--user", "you") as process:
        await process.wait()


@asynccontextmanager
async def child(*arguments: str, background: bool = False) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *arguments, env={"GUILD_LOG_LEVEL": "warning", **os.environ}, start_new_session=background
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(stop, asyncio.current_task().cancel)

    print(f"Starting {FILE} on {WORKERS} worker processes.", flush=True)
    async with (
        Guild.connect(FILE) as guild,
        child("run", FILE, "--workers", str(WORKERS), background=True) as supervisor,
    ):
        while len(workers := (await guild.directory()).workers) < WORKERS:
            if supervisor.returncode is not None:
                raise GuildError("The workers did not start. Their log is above.")
            await asyncio.sleep(0.05)
        print(f"They are up, with the process ids {', '.join(str(worker.pid) for worker in workers)}.")
        await play(guild)
        if sys.stdin.isatty() and sys.stdout.isatty():
            await chat()


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except GuildError as error:
        sys.exit(str(error))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(130)
