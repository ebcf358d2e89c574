import asyncio
import time
from pathlib import Path

from pydantic import BaseModel

from guild import Agent, rpc


class Dawdle(BaseModel):
    seconds: float
    blocking: bool
    diary: Path


class Slow(Agent):
    @rpc
    async def dawdle(self, message: Dawdle, ctx) -> str:
        with message.diary.open("a") as diary:
            diary.write("ran\n")
        if message.blocking:
            time.sleep(message.seconds)  # noqa: ASYNC251
        else:
            await asyncio.sleep(message.seconds)
        return "done"
