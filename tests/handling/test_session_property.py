"""Both sides play random moves at once, legal or not, while their workers come and go."""

import asyncio
import random
from collections import Counter

import pytest

from guild import Guild
from tests.handling.puppets import MESSAGES, bargain, heard, look, pair, play, start

SIDES = {"buyer": "initiator", "seller": "responder"}
WEIGHTS = {"open": 3, "offer": 25, "counter": 30, "pause": 14, "resume": 24, "accept": 2, "quit": 2}
SESSIONS, MOVES, RESTARTS = 3, 25, 3


def end_of_path(history):
    """The node that a history leads to. Fails if the graph has no such path."""
    node = None
    for _, name, role, _ in history:
        edges = [e for e in bargain.edges if (e.source, e.name) == (node, name) and e.by in (None, role)]
        assert edges, f"The {role} made {name} at {node}: {history}"
        node = edges[0].target
    return node


class Side:
    """One agent on a worker of its own, which restarts after some of its moves are answered."""

    def __init__(self, agent, spec, url, seed):
        self.agent, self.spec, self.url = agent, spec, url
        self.random = random.Random(f"{seed} {agent}")
        self.answered = asyncio.Queue()
        self.finished = asyncio.Event()
        self.outcomes = {}

    async def host(self):
        for moves in [self.random.randint(1, MOVES * SESSIONS // RESTARTS - 1) for _ in range(RESTARTS)]:
            async with Guild.run(self.spec, self.url, agents=[self.agent]):
                for _ in range(moves):
                    await self.answered.get()
        async with Guild.run(self.spec, self.url, agents=[self.agent]):
            await self.finished.wait()

    def script(self):
        return self.random.choices(list(MESSAGES), [WEIGHTS[edge] for edge in MESSAGES], k=MOVES)

    async def perform(self, guild, session, script):
        for number, edge in enumerate(script):
            text = f"{self.agent} {number}"
            self.outcomes[session, text] = (await play(guild, self.agent, session, edge, text)).error
            self.answered.put_nowait(None)


@pytest.mark.parametrize("grace", [10, 0.001], ids=["handed over", "cut off"])
@pytest.mark.parametrize("seed", range(2))
async def test_the_history_is_a_path_that_both_sides_agree_on(redis_url, seed, grace):
    spec = pair(grace=grace)
    sides = [Side(agent, spec, redis_url, seed) for agent in SIDES]
    async with Guild.connect(spec, redis_url) as guild, asyncio.TaskGroup() as workers:
        for side in sides:
            workers.create_task(side.host())
        sessions = [(await start(guild)).id for _ in range(SESSIONS)]
        await asyncio.gather(
            *(side.perform(guild, session, side.script()) for side in sides for session in sessions)
        )
        await guild.wait_idle()
        views = {(agent, s): await look(guild, agent, s) for agent in SIDES for s in sessions}
        moves_heard = {agent: (await heard(guild, agent)).moves for agent in SIDES}
        assert await guild.dead_letters() == []
        for side in sides:
            side.finished.set()

    outcomes = sides[0].outcomes | sides[1].outcomes
    for session in sessions:
        buyer, seller = views["buyer", session], views["seller", session]
        history = buyer.history
        assert (history, buyer.state, buyer.open) == (seller.history, seller.state, seller.open)
        assert [number for number, *_ in history] == list(range(1, len(history) + 1))
        assert end_of_path(history) == buyer.state
        assert buyer.open == (buyer.state != "done")

        accepted = [text for (of, text), error in outcomes.items() if of == session and not error]
        assert sorted(text for *_, text in history[1:]) == sorted(accepted)
        for agent, role in SIDES.items():
            delivered = [(edge, text) for of, edge, text in moves_heard[agent] if of == session]
            assert delivered == [(edge, text) for _, edge, by, text in history if by != role]

    kinds = Counter(outcomes.values())
    assert kinds[""] > SESSIONS and kinds["DialogueError"], f"The play was too tame to prove much: {kinds}"
