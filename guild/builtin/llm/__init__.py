"""`LLMAgent` and its parts. `run.py` has the loop, and is the place to start reading."""

from guild.builtin.llm.agent import LLMAgent

__all__ = ["LLMAgent"]
