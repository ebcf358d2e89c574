"""The relay with a batch handler. The release has none, so its worker could not import this."""

from guild import Agent, event
from tests.bench.contender import Tally, note_start
from tests.bench.workload import BATCH, Order


class BatchRelay(Agent):
    state: Tally

    @event(batch=BATCH)
    async def relay(self, messages: list[Order], ctx):
        note_start()
        for message in messages:
            self.state.count += 1
            self.state.total += message.number
            await ctx.publish("out", message)
