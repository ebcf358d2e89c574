"""A child that is forked inside a long-running command has nothing to do with the command's signals."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, signal, time
from guild.cli.shutdown import serve_until_signalled

def fork_and_terminate():
    if not (child := os.fork()):
        time.sleep(10)
        os._exit(0)
    os.kill(child, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def fork_and_look():
    if not (child := os.fork()):
        os._exit(signal.set_wakeup_fd(-1) != -1 or signal.getsignal(2) is not signal.default_int_handler)
    return os.waitpid(child, 0)[1]

async def work():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)  # This sets a wakeup fd.
    print(await asyncio.to_thread(fork_and_terminate), fork_and_terminate(), fork_and_look())
    print(len(signal.pthread_sigmask(signal.SIG_BLOCK, [])), flush=True)

asyncio.run(serve_until_signalled(work, patience=5))
"""


def test_a_forked_child_has_default_signals_from_its_first_moment():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=50, check=True
    )
    assert result.stdout.split() == ["-15", "-15", "0", "0"]
