"""The package in typescript/, for tests that run it."""

import fcntl
import subprocess
from functools import cache

from tests.support.processes import ROOT

PACKAGE = ROOT / "typescript"


@cache
def build_package():
    """It does nothing if the build is up to date, as it is under `make test`."""
    with (PACKAGE / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["make", "--silent", "typescript"], cwd=ROOT, check=True)


def node_command(program, *arguments):
    """For a program in typescript/test/agents, from where it can import the package by its name."""
    build_package()
    return ["node", str(PACKAGE / "test/agents" / program), *arguments]


def children_of(worker_pid):
    """The ids of the Node processes that a worker has started."""
    listed = subprocess.run(
        ["ps", "-A", "-o", "ppid=,pid=,args="], capture_output=True, text=True, check=True
    )
    rows = [line.split() for line in listed.stdout.splitlines()]
    return [int(pid) for parent, pid, program, *_ in rows if (int(parent), program) == (worker_pid, "node")]
