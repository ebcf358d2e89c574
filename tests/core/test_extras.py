import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from guild.core import extras
from guild.core.extras import install_hint

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", ["gateway", "llm", "otel", "test"])
def test_the_hint_installs_the_libraries_of_the_extra_for_this_python(extra):
    words = shlex.split(install_hint(extra))
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert set(map(Requirement, words[4:])) == set(map(Requirement, PROJECT["optional-dependencies"][extra]))


def test_a_checkout_that_is_not_installed_is_named_by_its_path(monkeypatch):
    monkeypatch.setattr(extras, "DISTRIBUTION", "guild-that-is-not-installed")
    assert shlex.split(install_hint("llm"))[4:] == [f"{ROOT}[llm]"]
