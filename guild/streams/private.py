"""The server that a guild gets when no URL is given. `server_supervisor` runs it, and explains the locks."""

import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from guild.core.errors import InvalidValue, Unavailable
from guild.core.ids import check_name, derive_id
from guild.streams import server_supervisor as supervisor

if sys.platform != "win32":
    import fcntl

_START_SECONDS = 30.0
_POLL_SECONDS = 0.003
_MAX_SOCKET_PATH = 103  # bytes on macOS; Linux allows 107
_LOG_LINES = 12

_HOW_TO_INSTALL = (
    "Found neither redis-server nor valkey-server on PATH. Install one with `apt install redis-server`, "
    "`brew install redis` or `conda install -c conda-forge redis-server`. Or set GUILD_REDIS_SERVER to "
    "the program, or GUILD_URL to a server that is running."
)


class NoServer(Unavailable):
    """This machine has no server program to start."""

    def __init__(self, message: str = _HOW_TO_INSTALL) -> None:
        super().__init__(message)


def find_server() -> Path | None:
    """The program that GUILD_REDIS_SERVER names, else the one on PATH."""
    if sys.platform == "win32":
        return None
    if chosen := os.environ.get("GUILD_REDIS_SERVER"):
        found = shutil.which(os.path.expanduser(chosen))
        if found is None:
            raise InvalidValue(
                f"GUILD_REDIS_SERVER is {chosen!r}, which is not a program that can be run. "
                "Set it to the path of redis-server or valkey-server, or unset it."
            )
    else:
        found = shutil.which("redis-server") or shutil.which("valkey-server")
    # Links stay unresolved: Debian's redis-server is a link to a program that acts on its own name.
    return Path(found).absolute() if found else None


class PrivateServer:
    """The server in `folder/.guild/<guild id>/`, which runs while any process holds it.

    Each `acquire()` is one hold, which ends with a `release()` or with its process. A forked child gets
    a copy of every hold, and releases only its copy.
    """

    def __init__(self, folder: Path, guild_id: str) -> None:
        name = check_name(guild_id, "guild id")
        # '..' and '.gitignore' are valid ids.
        self.path = folder.resolve() / ".guild" / (f"%2E{name[1:]}" if name.startswith(".") else name)
        self._holds: list[int] = []

    def acquire(self) -> str:
        """Start the server unless it runs, and return its URL once it has loaded its data. Blocks."""
        try:
            if not self.is_running():
                _require_server()  # before anything is written
            self._make_folder()
            hold = supervisor.open_lock(self.path / supervisor.HOLDERS_LOCK)
            try:
                address = self._join(hold)
            except BaseException:
                self._release_hold(hold)
                raise
        except Unavailable:
            raise
        except OSError as error:
            raise Unavailable(
                f"Cannot keep a private server in {self.path}: {error}. "
                "Use a local folder that you can write to, or set GUILD_URL."
            ) from error
        self._holds.append(hold)
        return f"unix://{quote(str(address))}"

    def release(self) -> None:
        """End one hold, if there is any. The last holder blocks until the server has stopped."""
        try:
            hold = self._holds.pop()
        except IndexError:
            return
        self._release_hold(hold)

    def is_running(self) -> bool:
        """Whether any process has the server up, which includes starting and restarting it."""
        return not self._is_free(supervisor.SERVER_LOCK)

    def _make_folder(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        ignore = self.path.parent / ".gitignore"
        if not ignore.exists():
            ignore.write_text("*\n")
        self.path.mkdir(mode=0o700, exist_ok=True)
        self.path.chmod(0o700)  # a copied or unpacked folder may have lost its mode
        # `_probe` can hold a lock only if its file exists.
        os.close(supervisor.open_lock(self.path / supervisor.SUPERVISOR_LOCK))

    def _join(self, hold: int) -> Path:
        deadline = time.monotonic() + _START_SECONDS
        while not supervisor.try_lock(hold, exclusive=False):
            self._pause(deadline)
        shortcut = None if _can_hold_socket(self.path) else _make_shortcut(self.path)
        address = (shortcut or self.path) / supervisor.SOCKET
        crashes = {self._latest_crash()}
        while True:
            with self._probe(supervisor.SUPERVISOR_LOCK) as unsupervised:
                # The probe holds off a new supervisor, so whatever gets this SHUTDOWN is an orphan.
                reply = _call(address, b"SHUTDOWN" if unsupervised else b"PING")
            if reply.startswith(b"-LOADING"):
                deadline = time.monotonic() + _START_SECONDS
            elif reply and not unsupervised:
                return address
            if not self.is_running():
                self._start_supervisor(shortcut)
            crashes.add(self._latest_crash())
            # One new crash may be the end of a server that had been well. A second is a failed start.
            if len(crashes) > 2:
                raise self._foreign_data() or self._failure("will not start", supervisor.CRASH_LOG)
            self._pause(deadline)

    def _start_supervisor(self, shortcut: Path | None) -> None:
        arguments = [_require_server(), *([shortcut] if shortcut else [])]
        launch = subprocess.run(
            [sys.executable, "-I", "-S", supervisor.__file__, *arguments],
            cwd=self.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        if launch.returncode:
            detail = launch.stderr.decode(errors="replace").strip()
            raise Unavailable(f"Cannot start the private server in {self.path}:\n{detail}")

    def _release_hold(self, hold: int) -> None:
        os.close(hold)  # not LOCK_UN, which would end the copies in forked processes too
        deadline = time.monotonic() + supervisor.STOP_SECONDS + 1
        while self.is_running() and not self._has_holders() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _has_holders(self) -> bool:
        """Holders share their lock. It is free, or the supervisor's alone, once they have all gone."""
        lock = supervisor.HOLDERS_LOCK
        return not self._is_free(lock, exclusive=True) and self._is_free(lock)

    def _is_free(self, lock: str, *, exclusive: bool = False) -> bool:
        with self._probe(lock, exclusive=exclusive) as free:
            return free

    @contextmanager
    def _probe(self, lock: str, *, exclusive: bool = False) -> Iterator[bool]:
        """Whether the lock could be taken. If so, it is held until the block ends."""
        try:
            descriptor = os.open(self.path / lock, os.O_RDWR)
        except OSError:
            yield True
            return
        try:
            yield supervisor.try_lock(descriptor, exclusive=exclusive)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # another thread may have forked meanwhile
            os.close(descriptor)

    def _latest_crash(self) -> int | None:
        try:
            return (self.path / supervisor.CRASH_LOG).stat().st_mtime_ns
        except FileNotFoundError:
            return None

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise self._failure(f"has not answered for {_START_SECONDS:g} s", supervisor.LOG)
        time.sleep(_POLL_SECONDS)

    def _foreign_data(self) -> Unavailable | None:
        """The error for data from another kind of server, or a newer one. The log would call it damaged."""
        program, header = _require_server(), b""
        for snapshot in self.path.glob("appendonlydir/*.base.rdb"):
            with snapshot.open("rb") as file:
                header = file.read(64)
        if not (writer := re.search(rb"(redis|valkey)-ver.(\d+)\.(\d+)", header, re.DOTALL)):
            return None
        about = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
        if not (reader := re.search(rb"^(Redis )?.*? v=(\d+)\.(\d+)", about)):
            return None
        wrote = writer[1].decode().title(), int(writer[2]), int(writer[3])
        reads = "Redis" if reader[1] else "Valkey", int(reader[2]), int(reader[3])
        if wrote[0] == reads[0] and wrote <= reads:
            return None
        old, new = (f"{kind} {major}.{minor}" for kind, major, minor in (wrote, reads))
        return Unavailable(
            f"The data in {self.path} was written by {old}, and {program} is {new}, which does not start "
            f"on it. Set GUILD_REDIS_SERVER to the program of {old} or newer, or delete that folder to start "
            f"from nothing. The server's own words are in {supervisor.CRASH_LOG} there."
        )

    def _failure(self, problem: str, log: str) -> Unavailable:
        lines = []
        with suppress(OSError):
            lines = (self.path / log).read_text(errors="replace").splitlines()[-_LOG_LINES:]
        tail = "".join(f"\n  {line}" for line in lines if line) or " nothing."
        return Unavailable(f"The private server {problem}. {self.path / log} ends with:{tail}")


def _require_server() -> Path:
    if program := find_server():
        return program
    raise NoServer


def _call(address: Path, command: bytes) -> bytes:
    """The start of the server's reply; empty if there is none."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(str(address))
        connection.sendall(command + b"\r\n")
        return connection.recv(256)
    return b""


def _can_hold_socket(folder: Path) -> bool:
    address = str(folder / supervisor.SOCKET)
    return address.isprintable() and len(address.encode()) <= _MAX_SOCKET_PATH


def _make_shortcut(folder: Path) -> Path:
    """A short link to a folder whose own path does not fit in a socket address."""
    name = Path(f"guild-{os.getuid()}", derive_id(ascii(str(folder))))
    link = tempfile.gettempdir() / name
    if not _can_hold_socket(link):
        link = "/tmp" / name
    link.parent.mkdir(mode=0o700, exist_ok=True)
    status = link.parent.lstat()
    # Whoever else could write there could lead this guild to a server of theirs.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise Unavailable(
            f"{link.parent} must be a folder that only you can open. Remove it, or point TMPDIR elsewhere."
        )
    with suppress(FileExistsError):
        link.symlink_to(folder)
    return link
