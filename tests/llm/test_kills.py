"""A real worker is killed after each model call, after each tool call and during an approval.

Each framework has a turn for each of those moments. All are held at theirs, so that one kill meets them all.
"""

from collections import Counter
from itertools import product

import pytest

from guild import Guild
from tests.builtin.scripted_model import HANG, ScriptedModel, calls, chunk, says
from tests.llm.screens import first_turn, the_question
from tests.support.processes import Processes
from tests.support.waiting import eventually

FRAMEWORKS = ("own", "pydantic", "openai")
MOMENTS = {
    "after model 1": "before find",
    "after tool 1": "before model 2",
    "after model 2, during the approval": "before approval",
    "after the approval": "before refund",
    "after tool 2": "before model 3",
    "after model 3": "before end",
}
CASES = [f"{framework} {place}" for framework, place in product(FRAMEWORKS, MOMENTS.values())]

FILE = """
id: desks
settings: {lease: 2s}
agents:
  - {id: proxy, class_name: guild.UserProxyAgent}
  - {id: own, class_name: tests.llm.desks.Own, user_facing: true, properties: {model: m}}
  - {id: pydantic, class_name: tests.llm.desks.Pydantic, user_facing: true}
  - {id: openai, class_name: tests.llm.desks.OpenAI, user_facing: true}
"""


class Model(ScriptedModel):
    """It breaks off in mid-sentence, once, where a case is to be held."""

    def __init__(self):
        super().__init__()
        self.held, self.finished = set(), Counter()

    def reply_to(self, request):
        case, number = request["messages"][0]["content"], len(self.tool_results()) + 1
        if case.endswith(f"before model {number}") and case not in self.held:
            self.held.add(case)
            return [chunk(content="Cut o"), HANG]
        self.finished[case, number] += 1
        if number == 3:
            return says("It is ", " and ".join(self.tool_results()))
        return calls((("find", "refund")[number - 1], {"case": case}), saying=f"{number}.", id=f"c{number}")


@pytest.mark.timeout(300)
async def test_no_finished_call_is_repeated_and_each_user_gets_one_answer(redis_url, tmp_path):
    (file := tmp_path / "desks.yaml").write_text(FILE)

    def done(case):
        return (tmp_path / case).read_text().split() if (tmp_path / case).exists() else []

    async def approve(case):
        question = await the_question(manager := guild.user(f"manager of {case}"))
        assert question.text == f'Allow refund for {case}?\n{{"case": "{case}"}}'
        await manager.answer(question.id, True)

    async def is_held(case):
        if case.endswith("approval"):
            return await guild.user(f"manager of {case}").questions()
        return case in model.held or "held" in done(case)

    early = [case for case in CASES if case.endswith(("refund", "model 3", "end"))]
    with Processes() as processes:
        async with Model() as model:
            env = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none", "DESK_FOLDER": tmp_path}
            first = await processes.worker(file, url=redis_url, env=env | {"HOLD": 1}, ready=False).ready()
            async with Guild.connect("desks", redis_url) as guild:
                for case in CASES:
                    await guild.user(case).send(case, target=case.split()[0])
                for case in early:
                    await approve(case)
                for case in CASES:
                    await eventually(lambda case=case: is_held(case), 60)
                first.kill()
                processes.worker(file, url=redis_url, env=env, ready=False)
                for case in CASES:
                    if case not in early:
                        await approve(case)
                screens = {case: await first_turn(guild.user(case)) for case in CASES}
                await guild.wait_idle(60)
                transcripts = {case: await guild.user(case).transcript() for case in CASES}
                asked = {case: await guild.user(f"manager of {case}").transcript() for case in CASES}
                assert await guild.dead_letters() == []

    assert model.finished == dict.fromkeys(product(CASES, (1, 2, 3)), 1)
    for case, screen in screens.items():
        assert [each for each in done(case) if each != "held"] == ["find", "refund", "end"], case
        assert [entry.kind for entry in transcripts[case]] == ["message", "response"], case
        assert [entry.kind for entry in asked[case]] == ["question", "answer"], case
        assert screen.answer.endswith("It is found and refunded"), case
        assert screen.draft == "1.\n\n2.\n\nIt is found and refunded", case
        assert [status for _, status in screen.tools] == ["running", "done", "waiting", "running", "done"], (
            case
        )
