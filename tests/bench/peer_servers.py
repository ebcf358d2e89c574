"""The durable peers' servers. Each starts empty, and syncs every write to the disk that Redis uses."""

import os
import pwd
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.ports import HOST, Port
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

POSTGRES = ROOT / ".tools/postgres/bin"
TEMPORAL = ROOT / ".tools/temporal/bin/temporal"


@contextmanager
def postgres():
    """Gives its URL. PostgreSQL refuses root, so root runs it as `nobody`, who must reach .tools."""
    with _place() as (folder, port):
        account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        create = [
            POSTGRES / "initdb",
            "data",
            "--username=bench",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run(create, check=True, cwd=folder, stdout=subprocess.DEVNULL, **account)
        settings = {
            "listen_addresses": HOST,
            "port": port,
            "unix_socket_directories": "",
            "fsync": "on",
            "synchronous_commit": "on",
            "shared_buffers": "512MB",
        }
        command = [
            POSTGRES / "postgres",
            "-D",
            "data",
            *(f"--{name}={value}" for name, value in settings.items()),
        ]
        with _running(command, folder, "ready to accept connections", **account):
            yield f"postgresql://bench@{HOST}:{port}/postgres"


@contextmanager
def temporal():
    """Gives the address of the development server, on SQLite. That is not Temporal's production set-up."""
    with _place() as (folder, port):
        command = [
            *(TEMPORAL, "server", "start-dev", "--headless", f"--ip={HOST}", f"--port={port}"),
            *("--db-filename=temporal.db", "--log-level=error"),
            *("--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"),
            "--dynamic-config-value=frontend.enableServerVersionCheck=false",
            "--dynamic-config-value=system.enableActivityEagerExecution=true",
            "--dynamic-config-value=system.enableEagerWorkflowStart=true",
        ]
        # None of the user's own Temporal settings reach it.
        variables = {"HOME": str(folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with _running(command, folder, f":{port}", env=variables):
            yield f"{HOST}:{port}"


@contextmanager
def _place():
    with ExitStack() as stack:
        port = Port()
        stack.callback(port.release)
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guild-peer-"))), port.number


@contextmanager
def _running(command, folder, ready, **options):
    """The server is taken to be up once it has written `ready`."""
    log = folder / "server.log"
    with (
        log.open("wb") as out,
        subprocess.Popen(command, cwd=folder, stdout=out, stderr=out, **options) as server,
    ):
        try:
            wait_until(lambda: server.poll() is not None or ready in log.read_text(), timeout=120)
            assert server.poll() is None, log.read_text()
            yield
        finally:
            server.send_signal(signal.SIGINT)
