"""What a user has been shown."""

import asyncio
from dataclasses import dataclass, field

from tests.support.waiting import eventually


@dataclass
class Screen:
    draft: str = ""
    tools: list[tuple[str, str]] = field(default_factory=list)
    answer: str = ""


async def first_turn(user):
    screen = Screen()
    async with asyncio.timeout(90):
        async for event in user.events("0"):
            if event.ends_turn:
                screen.answer = event.text
                return screen
            if event.kind in ("chunk", "reset"):
                screen.draft = screen.draft + event.text if event.kind == "chunk" else ""
            elif event.kind == "tool":
                screen.tools.append((event.message.name, event.message.status))
    raise AssertionError("The events ended.")


async def the_question(user):
    (question,) = await eventually(user.questions, 60)
    return question
