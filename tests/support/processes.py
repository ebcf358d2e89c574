"""Real `guild` processes, which never outlive their test.

    with GuildProcess.worker(file, url=redis_url) as worker:   # it is ready
        worker.kill()

For several, use `with Processes() as processes:`, then `processes.workers(2, file, url=redis_url)`.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from guild.cli.shutdown import LIFELINE
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
PATIENCE = 60


class GuildProcess:
    """`guild ARGUMENTS`, started at once. It can import `tests.…`, and its stdin is a pipe.

    In `env`, None removes a variable. With `supervised`, it drains and ends if the test process dies,
    and, like any child of a supervisor, takes no notice of a second signal.
    """

    def __init__(self, *arguments, url=None, env=None, cwd=None, supervised=True):
        self._folder = tempfile.TemporaryDirectory(prefix="guild-process-")
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        lifeline, self._lifeline = os.pipe()
        env = {"GUILD_URL": url, LIFELINE: lifeline if supervised else None, **(env or {})}
        with self._out.open("ab") as out, self._err.open("ab") as err:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "guild", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                env=environment(env),
                cwd=cwd,
                pass_fds=[lifeline],
                start_new_session=True,
            )
        os.close(lifeline)
        self.pid = self.popen.pid

    @classmethod
    def worker(cls, file, *arguments, ready=True, **options):
        process = cls("worker", file, *arguments, **options)
        try:
            return process.wait_ready() if ready else process
        except BaseException:
            process.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    @property
    def worker_id(self):
        return self.logs("Worker ready")[0]["worker"]

    def logs(self, event=None):
        """The whole log lines so far, as dicts: all, or those of one event."""
        lines = [json.loads(line) for line in self.stderr.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if event in (None, line["event"])]

    def wait_for_log(self, event, count=1, timeout=PATIENCE):
        """The lines of this event, once there are `count` of them."""
        self.wait_until(lambda: len(self.logs(event)) >= count, timeout)
        return self.logs(event)

    def wait_for_output(self, text, timeout=PATIENCE):
        self.wait_until(lambda: text in self.stdout, timeout)

    def wait_until(self, condition, timeout=PATIENCE):
        """Fails at once, and with the output, if the process ends first."""

        def met():
            ended = not self.alive
            if condition():
                return True
            if ended:
                raise RuntimeError(f"It ended with {self.popen.returncode}:\n{self.stdout}{self.stderr}")
            raise AssertionError(f"It has written:\n{self.stdout}{self.stderr}")

        wait_until(met, timeout)

    def wait_ready(self, timeout=PATIENCE):
        self.wait_for_log("Worker ready", timeout=timeout)
        return self

    async def ready(self, timeout=PATIENCE):
        """`wait_ready` for a test whose event loop must keep running."""
        return await asyncio.to_thread(self.wait_ready, timeout)

    def type(self, line):
        self.popen.stdin.write(f"{line}\n".encode())
        self.popen.stdin.flush()

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, timeout=PATIENCE):
        """Close its stdin, and return its exit code."""
        with suppress(BrokenPipeError):
            self.popen.stdin.close()
        return self.popen.wait(timeout)

    def stop(self, timeout=PATIENCE):
        """Let it drain, and return its exit code."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def close(self):
        """Kill it. What it logged goes to stderr, where pytest shows it if the test fails."""
        if self._lifeline is not None:
            self.kill()
            os.close(self._lifeline)
            self._lifeline = None
            if any("Worker ready" not in line for line in self.stderr.splitlines()):
                print(f"--- {' '.join(self.popen.args[2:])}\n{self.stderr[-20_000:]}", file=sys.stderr)
            self._folder.cleanup()


class Processes(ExitStack):
    """Starts processes, and kills those that are left when it is closed."""

    def start(self, *arguments, **options):
        return self.enter_context(GuildProcess(*arguments, **options))

    def worker(self, file, *arguments, **options):
        return self.enter_context(GuildProcess.worker(file, *arguments, **options))

    def workers(self, count, file, *arguments, **options):
        """They start side by side, and all are ready."""
        started = [self.worker(file, *arguments, ready=False, **options) for _ in range(count)]
        return [worker.wait_ready() for worker in started]


def environment(changes=None):
    """This process's variables, without those that would lead `guild` elsewhere."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": search_path, "GUILD_URL": None, "GUILD_LOG_LEVEL": None}
    return {name: str(value) for name, value in (variables | (changes or {})).items() if value is not None}


def run_guild(*arguments, url=None, input="", env=None, cwd=None, timeout=PATIENCE):
    """Run a command to its end. The result has `returncode`, `stdout` and `stderr`."""
    return subprocess.run(
        [sys.executable, "-m", "guild", *map(str, arguments)],
        input=input,
        capture_output=True,
        encoding="utf-8",
        env=environment({"GUILD_URL": url, **(env or {})}),
        cwd=cwd,
        timeout=timeout,
    )
