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
