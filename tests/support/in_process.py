"""The plugin behind `pytest --in-process`, which `make check` uses.

A test is skipped at the moment when it, or one of its fixtures, would start a process. So no test needs
a mark, and the selection stays right as tests are added.
"""

import sys

import pytest

_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}


class InProcessOnly:
    def __init__(self):
        self._testing = False
        sys.addaudithook(self._audit)

    def _audit(self, event, _arguments):
        if event in _STARTS and self._testing:
            pytest.skip("It starts a process. `make test` runs it.")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._testing = True
        try:
            return (yield)
        finally:
            self._testing = False
