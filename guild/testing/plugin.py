"""The pytest plugin. Until a test uses its fixture, it imports nothing but pytest."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from guild.client.locator import GuildSource
    from guild.testing.harness import GuildUnderTest

_GUILDS = pytest.StashKey[list["GuildUnderTest"]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("guild")
    group.addoption("--guild-url", metavar="URL", help="Run guilds on this server, and not in memory.")
    group.addoption(
        "--guild-replay", action="store_true", help="Run every handler twice, as if its worker had crashed."
    )


@pytest.fixture
def run_guild(request: pytest.FixtureRequest) -> Callable[..., "GuildUnderTest"]:
    """`async with run_guild("guild.yaml") as guild:` runs a fresh guild in this process.

    It takes the options of `guild.testing.GuildUnderTest`. A file's path starts at pytest's rootdir.
    """
    from guild.spec.models import GuildSpec
    from guild.testing.harness import GuildUnderTest

    config, guilds = request.config, request.node.stash.setdefault(_GUILDS, [])
    defaults = {"url": config.getoption("guild_url"), "replay": config.getoption("guild_replay")}

    def run(source: "GuildSource", **options: Any) -> GuildUnderTest:
        source = source if isinstance(source, GuildSpec) else config.rootpath / source
        guilds.append(guild := GuildUnderTest(source, **(defaults | options)))
        return guild

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A guild that a fixture holds is still open here. Its failure belongs to the test, not to teardown."""
    __tracebackhide__ = True
    try:
        return (yield)
    finally:
        for guild in item.stash.get(_GUILDS, ()):
            guild._failure.raise_once()
