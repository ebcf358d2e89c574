"""The process that runs a private server for as long as anybody holds it.

Holders can be killed at any moment, so stopping the server cannot be their job. All agreement goes
through `flock`, whose locks the kernel drops with their process:

- HOLDERS_LOCK is shared by every holder. The supervisor asks for it exclusively, gets it once the last
  holder has gone, and keeps it until the server has stopped. So a newcomer either keeps the running
  server alive or waits for its end, and never joins one that is stopping.
- SERVER_LOCK is held by the supervisor and inherited by the server, so no second server can write to the
  same files, even while the first outlives its supervisor.
- SUPERVISOR_LOCK is held by the supervisor alone, which tells a supervised server from such an orphan.

This file runs as a script in the server's folder, and imports only the standard library to start fast.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

if sys.platform != "win32":
    import fcntl

HOLDERS_LOCK = "holders.lock"
SERVER_LOCK = "server.lock"
SUPERVISOR_LOCK = "keeper.lock"  # Released versions, which may share the folder, use this name.
SOCKET = "redis.sock"
LOG = "server.log"
CRASH_LOG = "crash.log"  # the log of the latest server that ended unasked

STOP_SECONDS = 10.0
_LONGEST_PAUSE = 1.0

_OPTIONS = {
    "port": "0",
    "unixsocket": SOCKET,  # relative, so the depth of the folder does not matter
    "unixsocketperm": "600",
    "appendonly": "yes",
    "appendfsync": "always",
    "save": "",
    "maxmemory-policy": "noeviction",
    "loglevel": "warning",
    "hz": "50",  # the server acts on SIGTERM at its next tick, and the last holder waits for that
}


def open_lock(path: str | os.PathLike[str]) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def try_lock(descriptor: int, *, exclusive: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _Supervisor:
    def __init__(self, program: str, server_lock: int) -> None:
        self._command = [
            program,
            *(part for name, value in _OPTIONS.items() for part in (f"--{name}", value)),
        ]
        self._server_lock = server_lock
        self._server: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._unwanted = threading.Event()

    def run(self) -> None:
        holders = open_lock(HOLDERS_LOCK)
        serving = threading.Thread(target=self._serve)
        serving.start()
        fcntl.flock(holders, fcntl.LOCK_EX)
        with self._starting:
            self._unwanted.set()
        if self._server is not None:
            self._server.terminate()
            serving.join(STOP_SECONDS)
            self._server.kill()  # loses nothing: every write was synced before its reply
        serving.join()

    def _serve(self) -> None:
        pause = 0.0
        while not self._unwanted.wait(pause):
            started = time.monotonic()
            with suppress(OSError):  # the disk is full or the folder is gone, which may pass
                self._run_server()
            failing = time.monotonic() - started < _LONGEST_PAUSE
            pause = min(2 * pause + 0.02, _LONGEST_PAUSE) if failing else 0.0

    def _run_server(self) -> None:
        with open(LOG, "w") as log:
            try:
                with self._starting:
                    if self._unwanted.is_set():
                        return
                    self._server = subprocess.Popen(
                        self._command,
                        stdout=log,
                        stderr=log,
                        pass_fds=[self._server_lock],
                        env=os.environ | {"LC_ALL": "C"},  # Redis exits if its locale is not installed.
                    )
                outcome = f"ended with status {self._server.wait()}"
            except OSError as error:
                outcome = f"could not be run: {error.strerror}"
            print(self._command[0], outcome, file=log)
        if not self._unwanted.is_set():
            os.replace(LOG, CRASH_LOG)


def main(program: str, shortcut: str | None = None) -> None:
    server_lock = open_lock(SERVER_LOCK)
    if not try_lock(server_lock, exclusive=True):
        return
    if os.fork():
        return  # so that the holder has no child to wait for
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    # Holders that were signalled together with the supervisor still need their server in order to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    fcntl.flock(open_lock(SUPERVISOR_LOCK), fcntl.LOCK_EX)
    # If the supervisor is killed, this shell sees its input close and stops the process group.
    with subprocess.Popen(["/bin/sh", "-c", "read _; kill 0"], stdin=subprocess.PIPE):
        _Supervisor(program, server_lock).run()
    if shortcut is not None:
        with suppress(OSError):
            # If this folder was deleted and made again, the link now serves another supervisor.
            if not os.path.exists(shortcut) or os.path.samefile(shortcut, "."):
                os.unlink(shortcut)


if __name__ == "__main__":
    main(*sys.argv[1:])
