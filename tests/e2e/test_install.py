"""Guild as a user gets it: installed into a clean environment outside the checkout.

These tests reach the package index that pip is configured with.
"""

import os
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.support.processes import ROOT, environment

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd, input=""):
    env = environment({"PYTHONPATH": None, "PIP_DISABLE_PIP_VERSION_CHECK": 1})
    env = {name: value for name, value in env.items() if not name.startswith(("GIT_", "PYTEST_"))}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, input=input, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the project as it is on disk, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("guild", "agents", "config", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".guild"))
    for file in filter(os.path.isfile, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        run(*git, *step, cwd=folder)
    return folder


def install(requirement, folder):
    """Returns the new environment's programs. It borrows this one's pip, which saves installing another."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement, cwd=folder)
    return folder / "venv/bin"


def start_a_project_and_chat(programs, folder):
    run(programs / "guild", "init", "shop", cwd=folder)
    chat = programs / "guild", "chat", "guild.yaml", "--user", "alice"
    assert "you have ordered: tea, cake." in run(*chat, cwd=folder / "shop", input="tea\ncake\n")


def test_the_wheel_holds_the_package_and_runs_a_new_project_and_its_test(source, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    with ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {str(file.relative_to(source)) for file in source.glob("guild/**/*") if file.is_file()}
    assert held >= {
        "guild/py.typed",
        "guild/streams/lua/commit.lua",
        "guild/streams/lua/parts/batch.lua",
        "guild/gateway/static/chat/index.html",
        "guild/gateway/static/console/page.html",
        "guild/cli/template/guild.yaml.in",
    }

    programs = install(f"{wheel}[test]", tmp_path)
    start_a_project_and_chat(programs, tmp_path)
    assert "1 passed" in run(programs / "pytest", "-W", "error", cwd=tmp_path / "shop")


def test_an_install_from_git_with_no_extras_runs_a_new_project(source, tmp_path):
    start_a_project_and_chat(install(f"git+{source.as_uri()}", tmp_path), tmp_path)
