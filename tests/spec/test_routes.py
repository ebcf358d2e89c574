import itertools
import subprocess
import sys

import pytest

from guild import InvalidMessage, LimitExceeded, Route, Settings
from guild.spec.routes import Router


def router(*routes, **settings):
    return Router([Route(**route) for route in routes], Settings(**settings))


def test_the_first_match_wins():
    routes = router(
        {"from": "a", "type": "T", "to": "both"},
        {"type": "T", "to": "type/key"},
        {"when": '$contains(text, "loan")', "topic": "loans"},
    )
    assert routes.match("a", "T", b"never parsed").to == "both"
    assert routes.match("b", "T", b"never parsed").to == "type/key"
    assert routes.match("a", "U", b'{"text": "a loan"}').topic == "loans"
    assert routes.match("a", "U", b'{"text": "hello"}') is None
    assert routes.match("a", "U", b"{}") is None


@pytest.mark.parametrize(
    ("value", "matches"), [("1", True), ('"a"', True), ("0", False), ("[0]", False), ("null", False)]
)
def test_truth_is_jsonatas(value, matches):
    assert bool(router({"when": "x", "to": "a"}).match("a", "T", f'{{"x": {value}}}'.encode())) is matches


@pytest.mark.parametrize(
    ("when", "said"),
    [
        ("($f := function($n) { $f($n) }; $f(1))", "ran for over"),
        ("($f := function($n) { 1 + $f($n) }; $f(1))", "recursed too deep"),
    ],
)
def test_a_runaway_condition_is_stopped_and_the_router_goes_on(when, said):
    routes = router({"when": f"loop ? {when} : true", "to": "a"})
    with pytest.raises(LimitExceeded, match=f"{said}.*settings.expression_timeout"):
        routes.match("a", "T", b'{"loop": true}')
    assert routes.match("a", "T", b'{"loop": false}')


def test_each_message_gets_the_whole_time(monkeypatch):
    monkeypatch.setattr("guild.spec.expressions.thread_time", itertools.count().__next__)
    routes = router({"when": "x > 1", "to": "a"}, expression_timeout=20)
    assert all(routes.match("a", "T", b'{"x": 2}') for _ in range(50))


def test_a_failing_condition_does_not_quote_the_message():
    with pytest.raises(InvalidMessage, match=r"routes\[0\]\.when.*T2009") as caught:
        router({"when": "x > 1", "to": "a"}).match("a", "T", b'{"x": "private"}')
    assert "private" not in str(caught.value)


def test_compiling_leaves_the_recursion_limit_alone():
    code = (
        "import sys; from guild.spec.routes import Condition; sys.setrecursionlimit(900);"
        "Condition('x', 0); print(sys.getrecursionlimit())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "900\n"
