import os
import pty
import select
import signal
import subprocess
import sys

from guild import Guild
from tests.support.processes import PATIENCE, environment, run_guild
from tests.support.waiting import eventually, wait_until


def test_piped_lines_are_turns_and_checked_answers(bank):
    dialogue = [
        ("[red]hi :smile: \x1b[2J", [r"echo: [red]hi :smile: \x1b[2J"]),
        ("", []),
        ("confirm", ["? Go ahead?"]),
        ("maybe", ["! Answer yes or no."]),
        ("yes", ["confirmed: True"]),
        ("address", ["? Where to?"]),
        ('{"floor": 2}', ["! The answer does not fit the question: 'city' is a required property."]),
        ("Oslo", []),
        ("3", ["lives at: city='Oslo' floor=3"]),
        ("revise", ["a draft", "the final word"]),
    ]
    typed = "".join(f"{line}\n" for line, _ in dialogue)
    result = run_guild("chat", bank, "--user", "alice", input=typed, url="memory://")
    assert result.stdout.splitlines() == [line for _, shown in dialogue for line in shown]
    assert (result.returncode, result.stderr) == (0, "")


def test_threads_keep_their_own_transcripts_and_questions(bank):
    bank.write_text(bank.read_text().replace("Teller}", "Teller, scope: thread}"))
    dialogue = [
        ("confirm", ["? Go ahead?"]),
        ("/thread", ["A question waits in another thread: /thread work"]),
        ("/etc/hosts", ["echo: /etc/hosts"]),
        ("/delete", ["! The main thread cannot be renamed or deleted. /clear empties it."]),
        ("/transcript", ["alice> /etc/hosts", "echo: /etc/hosts"]),
        ("/clear", ["The thread is empty now."]),
        ("/transcript", []),
        ("/thread work", ["? Go ahead?"]),
        ("/rename Big plans", []),
        ("yes", ["confirmed: True"]),
        ("/transcript", ["alice> confirm", "? Go ahead?", "answer> Yes", "confirmed: True"]),
        ("/threads", ["  (main)", "* work    Big plans"]),
        ("/delete", ["The thread is deleted. You are in the main one."]),
        ("/threads", ["* (main)"]),
    ]
    typed = "".join(f"{line}\n" for line, _ in dialogue)
    result = run_guild("chat", bank, "--user", "alice", "--thread", "work", input=typed, url="memory://")
    assert result.stdout.splitlines() == [line for _, shown in dialogue for line in shown]
    assert (result.returncode, result.stderr) == (0, "")


def test_say_and_history_take_a_thread(bank, redis_url):
    alice = bank, "--user", "alice"
    assert run_guild("say", *alice, "--thread", "work", "hello", url=redis_url).stdout == "echo: hello\n"
    assert "alice: hello" in run_guild("history", *alice, "--thread", "work", url=redis_url).stdout
    assert run_guild("history", *alice, url=redis_url).stdout == "alice has no history.\n"


def test_a_failed_turn_is_an_alert_and_the_next_goes_on(bank):
    result = run_guild("chat", bank, "--user", "alice", input="fail\nhello", url="memory://")
    alert, answer = result.stdout.splitlines()
    assert alert.startswith("! Something went wrong") and answer == "echo: hello"
    said = run_guild("say", bank, "--user", "alice", "fail", url="memory://")
    assert (said.returncode, said.stdout, "could not be answered" in said.stderr) == (1, "", True)


def test_pieces_show_at_once_and_ctrl_c_cancels_the_turn(bank, redis_url, processes, tmp_path):
    processes.worker(bank, url=redis_url)
    chat = processes.start("chat", "bank", "--user", "alice", url=redis_url)
    chat.type(f"stream {tmp_path / 'never'}")
    chat.wait_for_output("first ")
    chat.signal(signal.SIGINT)
    chat.wait_for_output("\n! Cancelled")

    chat.type(f"stream {tmp_path / 'gate'}")
    chat.wait_until(lambda: chat.stdout.endswith(")\nfirst "))
    (tmp_path / "gate").touch()
    chat.wait_until(lambda: chat.stdout.endswith(")\nfirst second third\n"))
    chat.signal(signal.SIGINT)
    assert chat.popen.wait(PATIENCE) == 130


async def test_what_others_cause_is_shown_unprompted(bank, redis_url, processes):
    processes.worker(bank, url=redis_url)
    async with Guild.connect("bank", redis_url) as guild:
        alice, boss = guild.user("alice"), guild.user("boss")
        await alice.send("approve boss")
        await eventually(boss.questions, PATIENCE)
        chat = processes.start("chat", "bank", "--user", "boss", url=redis_url)
        chat.wait_for_output("? May they?\n")
        chat.type("no")
        await alice.ask("tell boss", timeout=PATIENCE)
        assert (await alice.history())[1].text == "approved: False"
        chat.wait_for_output("! Notice: Mind the gap\nSomebody says hello\n")

        await alice.send("approve boss")
        [question] = await eventually(boss.questions, PATIENCE)
        await boss.answer(question.id, True)
        chat.wait_for_output("? May they?\nThat question is no longer open.\n")


def test_the_file_is_run_only_while_no_worker_is_live(bank, redis_url, processes):
    worker = processes.worker(bank, url=redis_url)
    chat = processes.start("chat", bank, "--user", "alice", url=redis_url)
    chat.type("pid")
    chat.wait_for_output(f"{worker.pid}\n")
    assert worker.stop() == 0
    chat.type("pid")
    assert (chat.wait(), chat.stdout) == (0, f"{worker.pid}\n{chat.pid}\n")

    by_id = run_guild("say", "bank", "--user", "alice", "hello", url=redis_url)
    assert (by_id.returncode, "has no live worker" in by_id.stderr) == (1, True)


def test_a_question_outlives_the_command_on_the_private_server(bank):
    said = run_guild("say", bank, "--user", "alice", "pick")
    assert (said.returncode, "Which one?" in said.stderr) == (1, True)
    assert (
        run_guild("chat", bank, "--user", "alice", input="green\n").stdout == "? Which one?\npicked: green\n"
    )


def test_with_no_server_program_one_turn_runs_in_memory(bank, no_server_program):
    said = run_guild("say", bank, "--user", "alice", "hello", env=no_server_program)
    assert (said.returncode, said.stdout) == (0, "echo: hello\n")
    assert "nothing will be kept" in said.stderr and "apt install" in said.stderr


def test_a_terminal_gets_a_prompt(bank, tmp_path):
    terminal, device = pty.openpty()
    shown = bytearray()

    def expect(text):
        def has_come():
            while select.select([terminal], [], [], 0)[0]:
                shown.extend(os.read(terminal, 4096))
            assert text in shown
            return True

        wait_until(has_come, PATIENCE)
        del shown[: shown.index(text) + len(text)]

    command = [sys.executable, "-m", "guild", "chat", bank, "--user", "alice", "--url", "memory://"]
    env = environment({"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1})
    with subprocess.Popen(command, stdin=device, stdout=device, stderr=device, env=env) as chat:
        try:
            expect(b"alice>")
            os.write(terminal, b"half a thought\x03confirm\r")
            expect(b"answer (yes/no)>")
            os.write(terminal, b"\x03")
            expect(b"Cancelled")
            os.write(terminal, b"/thread work\r")
            expect(b"alice in work>")
            os.write(terminal, b"/thread\r")
            expect(b"(not answered)")
            expect(b"alice>")
            os.write(terminal, b"/quit\r")
            assert chat.wait(PATIENCE) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(device)
