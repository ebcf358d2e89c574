import os
import signal

import pytest
import structlog

from tests.support.in_process import InProcessOnly
from tests.support.servers import RedisServer
from tests.support.shards import Sharded


def pytest_addoption(parser):
    parser.addoption("--in-process", action="store_true", help="skip each test that starts a process")
    parser.addoption("--shards", type=int, default=1, help="the shards of each guild that names no number")


def pytest_configure(config):
    # These frameworks would otherwise contact their makers.
    os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", OPENAI_AGENTS_DISABLE_TRACING="1")
    # A shell starts a background job with SIGINT ignored, and children inherit that. They do not inherit
    # a handler, so with one in place they can be interrupted as in a terminal.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("--in-process"):
        config.pluginmanager.register(InProcessOnly())
    if (shards := config.getoption("--shards")) > 1:
        config.pluginmanager.register(Sharded(shards))


@pytest.fixture(autouse=True)
def _unconfigured_logging():
    """A command that a test runs in this process sets logging up, which must not outlast that test."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def redis_server():
    """One server for each test process. A test that stops or reconfigures a server starts its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    """The shared server, emptied."""
    with redis_server.client() as client:
        client.flushall()
    return redis_server.url


@pytest.fixture(params=["redis", "memory"])
def url(request):
    """Runs a test once on a real server and once in memory."""
    return request.getfixturevalue("redis_url") if request.param == "redis" else "memory://"
