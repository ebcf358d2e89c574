"""Runs the code in the README and the manual.

- A page's `python` blocks run in order as one module: under pytest if they define a test, else as a program.
- They run in a new `guild init` project that also has the examples' `agents/` and `config/`.
- A block whose first line is a comment with a file's name, such as `# desk.py`, is that file instead.
- A page whose first block imports nothing may use Guild's public names, `BaseModel` and `Field`.
- A `yaml` block that has an `id` and `agents` must load as a guild file.
- A block that cannot run has `<!-- not run: the reason -->` on the line before it. It must still parse.
"""

import ast
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from guild.cli.commands.init import write_project
from guild.spec.files import load_spec
from tests.support.processes import PATIENCE, ROOT, Processes, environment

BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(python|yaml)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ONLY_OUR_PLUGINS = "--disable-plugin-autoload", "-p", "asyncio", "-p", "guild"
PRELUDE = "from guild import *; from pydantic import BaseModel, Field"


class Block(NamedTuple):
    language: str
    line: int
    text: str
    runs: bool

    @property
    def file(self):
        named = re.match(r"# ([\w/]+\.(?:py|yaml))\n", self.text)
        return named and named[1]

    @property
    def is_guild_file(self):
        return self.language == "yaml" and all(
            re.search(f"(?m)^{key}:", self.text) for key in ("id", "agents")
        )


def blocks_of(text):
    return [
        Block(found[2], text.count("\n", 0, found.start(3)), found[3], not found[1])
        for found in BLOCK.finditer(text)
    ]


def module_of(blocks):
    """Each block keeps its line numbers, so a traceback's are those of the page."""
    source = "" if not blocks or re.search(r"(?m)^(import|from) ", blocks[0].text) else PRELUDE
    for block in blocks:
        source += "\n" * (block.line - source.count("\n")) + block.text
    return source


def check_page(text, folder, url):
    blocks = blocks_of(text)
    for block in blocks:
        if block.language == "python":
            compile("\n" * block.line + block.text, "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    blocks = [block for block in blocks if block.runs]
    write_project(folder)
    for name in ("agents", "config"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(".guild", "__pycache__"))
    for block in blocks:
        if block.file or block.is_guild_file:
            file = folder / (block.file or f"config/line_{block.line}.yaml")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block.text)
            if block.is_guild_file:
                load_spec(file, import_classes=False)

    code = [block for block in blocks if block.language == "python"]
    if not code:
        return
    files = list(dict.fromkeys(block.file for block in code if block.file))
    source = module_of([block for block in code if not block.file])
    (folder / "page.py").write_text(source)
    if any(re.search(r"(?m)^(async )?def test_", block.text) for block in code):
        commands = [["-m", "pytest", *ONLY_OUR_PLUGINS, "-o", "pythonpath=. agents", "page.py", *files]]
    else:
        commands = [[file] for file in (*files, "page.py")]
    with Processes() as processes:
        if 'connect("config/support.yaml")' in source:
            processes.worker(folder / "config/support.yaml", url=url)
        for command in commands:
            done = subprocess.run(
                [sys.executable, *command],
                cwd=folder,
                env=environment({"GUILD_URL": url}),
                input="",
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )
            assert done.returncode == 0, done.stdout + done.stderr


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks_of(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, redis_url):
    check_page(page.read_text(), tmp_path, redis_url)


def test_a_failing_block_is_reported_at_its_line_and_a_marked_one_is_not_run(tmp_path):
    page = (
        "<!-- not run: it exits -->\n```python\nraise SystemExit\n```\n\n```python\nimport os\n1 / 0\n```\n"
    )
    with pytest.raises(AssertionError, match=r"(?s)line 8.*ZeroDivisionError"):
        check_page(page, tmp_path, "memory://")
