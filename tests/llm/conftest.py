import pytest

from tests.builtin.scripted_model import ScriptedModel


@pytest.fixture
async def model(monkeypatch):
    async with ScriptedModel() as model:
        monkeypatch.setenv("LLM_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
        yield model
