"""The world that the sample's steps act on: a folder, which workers in any process share, and a model."""

import os
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

from tests.builtin.scripted_model import ScriptedModel


@asynccontextmanager
async def fresh():
    """Make a new world for this process and its children, and give its model."""
    with tempfile.TemporaryDirectory() as folder:
        async with ScriptedModel() as model:
            with patch.dict(
                os.environ, SAMPLE_FOLDER=folder, SAMPLE_MODEL_URL=model.url, OPENAI_API_KEY="none"
            ):
                yield model


def _file(name):
    return Path(os.environ["SAMPLE_FOLDER"], name)


def record(case, step):
    with _file(f"{case}.steps").open("a") as file:
        file.write(f"{step}\n")


def steps_run(case):
    file = _file(f"{case}.steps")
    return file.read_text().splitlines() if file.exists() else []


def mend():
    """From now on, the service that hung answers, and the message that failed can be handled."""
    _file("mended").touch()


def is_mended():
    return _file("mended").exists()
