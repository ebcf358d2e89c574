"""The plugin and `guild init`, as a user's own pytest and shell meet them."""

import subprocess
import sys

import pytest

from guild import GuildBuilder
from guild.cli.commands.init import write_project
from tests.support.processes import PATIENCE, environment, run_guild

ONLY_OUR_PLUGINS = "--disable-plugin-autoload", "-p", "asyncio", "-p", "guild"
FAILING = """
import pytest, random
from desk import Clerk
from guild import ChatRequest, Context, rpc

class Broken(Clerk):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        return {}["no such item"]

@pytest.fixture
async def guild(run_guild):
    async with run_guild("guild.yaml", fakes={"clerk": Broken}) as guild:
        yield guild

async def test_through_a_fixture(guild):
    await guild.user("alice").ask("tea")

async def test_by_the_option(run_guild, monkeypatch):
    async with run_guild("guild.yaml") as guild:
        monkeypatch.setattr("desk.ChatRequest.text", property(lambda _: str(random.random())), raising=False)
        await guild.user("alice").ask("tea")
"""


def python(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def test_loading_the_plugin_imports_nothing_else_of_guild():
    code = "import sys, guild.testing.plugin; print(*sorted(m for m in sys.modules if m.startswith('guild')))"
    assert python("-c", code).stdout.split() == ["guild", "guild.testing", "guild.testing.plugin"]


def test_a_new_project_passes_and_a_handlers_exception_is_a_failure_of_the_test(tmp_path):
    write_project(tmp_path)
    (tmp_path / "test_failing.py").write_text(FAILING)
    report = python(
        "-m", "pytest", *ONLY_OUR_PLUGINS, "--guild-replay", "--show-capture=no", cwd=tmp_path
    ).stdout
    assert "2 failed, 1 passed in" in report, report
    assert '>       return {}["no such item"]' in report, report
    assert "did something else" in report
    assert "RemoteError" not in report


@pytest.mark.parametrize(("name", "guild_id"), [("my shop!", "my-shop"), ("2026", "2026"), ("店", "guild")])
def test_any_folder_name_gives_a_valid_guild(tmp_path, name, guild_id):
    write_project(tmp_path / "new" / name)
    assert GuildBuilder.from_file(tmp_path / "new" / name / "guild.yaml").build_spec().id == guild_id


def test_init_overwrites_nothing(tmp_path):
    (mine := tmp_path / "pytest.ini").write_text("mine")
    result = run_guild("init", tmp_path)
    assert result.returncode == 2
    assert "already has pytest.ini" in result.stderr
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "mine")
