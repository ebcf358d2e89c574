"""Small files that would cost far more than their size are stopped early."""

import json
import tomllib

import pytest

from guild.spec import checks
from guild.spec.parsing.nodes import MAX_PROBLEMS, TOO_DEEP, TOO_MANY


@pytest.mark.parametrize("line", ["x-a{} = 1", "[x-a{}]", "[[x-a{}]]", 'x-b = {{c = """d"""", e{} = 1}}'])
@pytest.mark.parametrize("part", [".a", ' . "a#\\""', ".'a'"])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(problems, monkeypatch, line, part):
    monkeypatch.delattr(tomllib, "loads")
    assert problems(f'id = "g"\n{line.format(part * 15000)}', "g.toml") == [f"g.toml:2: {TOO_DEEP}"]


@pytest.mark.parametrize("form", ['"{}"', "'{}'", '"""\n{}"""', "'''\n{}'''", '"{0}" # {0}'])
def test_dots_in_text_are_not_a_key(load, form):
    dotted = "a." * 100 + "a"
    assert load(f'id = "g"\ndescription = {form.format(dotted)}', "g.toml").description == dotted


def test_deep_brackets_are_refused_before_the_rest_is_scanned(problems):
    assert problems("id: g\nx-a: " + "[" * 60 + "`") == [f"g.yaml: {TOO_DEEP}"]


def test_a_huge_number_in_toml_is_refused(problems):
    assert "too many digits" in problems(f'id = "g"\nx-a = 0x{"f" * 5000}', "g.toml")[0]


def test_a_huge_number_in_yaml_is_not_converted(load):
    number = "1" + ":1" * 5000
    agent = f"{{id: a, class_name: b.C, properties: {{n: {number}}}}}"
    spec = load(f"%YAML 1.1\n---\nid: g\nagents: [{agent}]", import_classes=False)
    assert spec.agents[0].properties == {"n": number}


@pytest.mark.parametrize(
    "wrong",
    [
        {f"key{number}": 1 for number in range(1000)},
        {"agents": [{"id": f"a{number}"} for number in range(1000)]},
        {"routes": [{"from": f"a{number}", "topic": "t"} for number in range(1000)]},
        {"name": "".join(f"${{UNSET_{number}}}" for number in range(1000))},
    ],
    ids=["keys", "agents", "routes", "variables"],
)
def test_checking_stops_after_many_problems(problems, wrong):
    lines = problems(json.dumps({"id": "g"} | wrong, indent=1), "g.json")
    assert len(lines) == MAX_PROBLEMS + 1
    assert lines[-1].endswith(TOO_MANY)


def test_the_names_compared_for_hints_are_bounded(problems, monkeypatch):
    compared = []
    monkeypatch.setattr(checks, "did_you_mean", lambda _, names: compared.extend(names) or "")
    agents = [{"id": f"agent{number}", "class_name": "a.B"} for number in range(1500)]
    routes = [{"from": "agent0", "to": f"agnt{number}"} for number in range(1500)]
    problems(json.dumps({"id": "g", "agents": agents, "routes": routes}), "g.json", import_classes=False)
    assert 0 < len(compared) <= (MAX_PROBLEMS + 1) * 1000
