"""A step's error, as the first run and a replay see it."""

import errno
import gzip
import json
import sqlite3
import ssl
import subprocess
import sys
import threading
import urllib.error
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from http import HTTPStatus
from http.client import HTTPMessage
from pathlib import Path

import httpx
import openai
import pytest
import redis
import requests
from pydantic import BaseModel, Field, ValidationError, field_validator

from guild import AskTimeout, LimitExceeded, LossyValueWarning, RemoteError, SendUncertain, Settings
from guild.core.codec import losses
from guild.journal.values import read_error, write_error

REFUSE = Settings(lossy_values="refuse")
pytestmark = pytest.mark.filterwarnings("error::guild.LossyValueWarning")
lossy = pytest.mark.filterwarnings("ignore::guild.LossyValueWarning")


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(losses, "_warned", set())


def caught(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return error
    raise AssertionError("It did not fail.")


def replayed(error, settings=REFUSE):
    body, details = write_error(error, settings)
    assert details
    return read_error(body, details)


class Order(BaseModel):
    number: int = Field(gt=0)
    lines: list[int] = []
    name: str = ""

    @field_validator("name")
    @classmethod
    def named(cls, name):
        if name:
            raise ValueError("no such name")
        return name


class Declined(Exception):
    def __init__(self, text, **details):
        super().__init__(f"declined: {text}")
        vars(self).update(details)


class Slotted(Exception):
    __slots__ = ("code", "extra")

    def __init__(self, code):
        self.code, self.extra = code, None


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Mixed(KeyError, OSError):
    pass


DATA = {
    "at": date(2030, 1, 2),
    "sum": Decimal("1.50"),
    "status": HTTPStatus.GONE,
    "order": Order(number=1),
    "nested": {1: (b"\xff", {2}), "big": 2**80, "far": float("inf"), "odd": "\ud800"},
}
ERRORS = [
    (Declined("no", **DATA), list(DATA)),
    (Slotted(3), ["code", "extra"]),
    (Frozen(3), ["code"]),
    (Mixed("key"), []),
    (AskTimeout("late"), ["errno"]),
    (SendUncertain("perhaps", "key"), ["idempotency_key"]),
    (caught(Path("no-such-file").rename, "other"), ["errno", "strerror", "filename", "filename2"]),
    (OSError(errno.EIO, "no file name"), ["errno", "filename"]),
    (BlockingIOError(errno.EAGAIN, "later", 7), ["characters_written"]),
    (TimeoutError(), ["errno"]),
    (KeyError(("a", 1)), []),
    (caught(b"\xff".decode), ["object", "start", "end", "reason"]),
    (caught(json.loads, "{"), ["pos", "lineno", "doc"]),
    (caught(compile, "a b", "file", "exec"), ["lineno", "text", "filename"]),
    (caught(__import__, "no_such_module"), ["name"]),
    (caught(getattr, threading.Lock(), "nothing"), ["name"]),
    (subprocess.CalledProcessError(3, [Path("tool"), "-x"], b"out", b"err"), ["returncode", "cmd", "stdout"]),
    (subprocess.TimeoutExpired("tool", 1.5), ["timeout"]),
    (caught(sqlite3.connect, "no-such-folder/file"), ["sqlite_errorname"]),
    (ssl.SSLError(1, "bad record"), ["errno"]),
    (urllib.error.URLError("unknown"), ["reason"]),
    (redis.exceptions.MovedError("12 host:7000"), ["slot_id", "node_addr"]),
    (redis.ConnectionError("away"), []),
    (LimitExceeded("max_hops", "Too far."), ["limit"]),
    (RemoteError("failed", "KeyError"), ["error_type"]),
]


@pytest.mark.parametrize(("error", "names"), ERRORS, ids=[type(error).__name__ for error, _ in ERRORS])
def test_an_error_comes_back_with_its_class_text_and_attributes(error, names):
    copy = replayed(error)
    assert (type(copy), str(copy), copy.args) == (type(error), str(error), error.args)
    assert [repr(getattr(copy, name)) for name in names] == [repr(getattr(error, name)) for name in names]


def test_a_validation_error_keeps_its_problems():
    error = caught(Order.model_validate, {"number": 0, "lines": ["x"], "name": "a"})
    copy = replayed(error)
    assert (type(copy), str(copy), repr(copy.errors())) == (ValidationError, str(error), repr(error.errors()))


def test_causes_notes_and_groups_are_kept_even_in_a_circle():
    first, second = Declined("first", retryable=True), KeyError("second")
    group = ExceptionGroup("both", [first, ExceptionGroup("inner", [second])])
    first.__cause__, second.__context__ = second, group
    group.add_note("while paying")
    copy = replayed(group)
    one, (two,) = copy.exceptions[0], copy.exceptions[1].exceptions
    assert (repr(copy), copy.__notes__, one.retryable) == (repr(group), ["while paying"], True)
    assert (one.__cause__, two.__context__) == (two, copy)
    assert (one.__suppress_context__, two.__suppress_context__) == (True, False)


HEADERS = {"Retry-After": "3", "Set-Cookie": "session=hush", "Content-Encoding": "gzip"}


def httpx_response(library=httpx):
    request = library.Request("POST", "https://shop.test/pay", headers={"Authorization": "hush"}, json="hush")
    return library.Response(429, headers=HEADERS, content=gzip.compress(b'{"code": 7}'), request=request)


def requests_response():
    response = requests.Response()
    response.request = requests.Request("POST", "https://ann:hush@shop.test/pay", json="hush").prepare()
    response.status_code, response.url, response._content = 429, "https://shop.test/pay", b'{"code": 7}'
    response.headers.update(HEADERS)
    return response


def openai_error():
    response = httpx_response(sys.modules[openai.DefaultHttpxClient.__base__.__module__])
    return openai.RateLimitError("slow down", response=response, body={"code": "quota"})


@pytest.mark.parametrize(
    "error",
    [caught(httpx_response().raise_for_status), caught(requests_response().raise_for_status), openai_error()],
    ids=["httpx", "requests", "openai"],
)
def test_an_http_error_keeps_its_response_and_no_credentials(error):
    copy = replayed(error)
    response = copy.response
    assert (type(copy), str(copy), type(response)) == (type(error), str(error), type(error.response))
    assert (response.status_code, response.headers["retry-after"], response.json()) == (429, "3", {"code": 7})
    assert (copy.request.method, str(copy.request.url)) == ("POST", "https://shop.test/pay")
    assert b"hush" not in b"".join(write_error(error, REFUSE))


@lossy
def test_an_error_of_urllib_keeps_its_status_and_headers():
    headers = HTTPMessage()
    headers["Retry-After"] = "3"
    with urllib.error.HTTPError("https://shop.test", 429, "Slow", headers, None) as error:
        copy = replayed(error)
    assert (type(copy), copy.code, copy.headers["retry-after"], str(copy)) == (
        type(error),
        429,
        "3",
        str(error),
    )


def fail_with_a_lock():
    raise Declined("busy", lock=threading.Lock(), retryable=True)


def test_under_refuse_the_first_run_sees_what_a_replay_would():
    error = caught(fail_with_a_lock)
    with pytest.warns(LossyValueWarning, match=r"Declined\.lock"):
        written = write_error(error, REFUSE)
    first, replay = read_error(*written, error), read_error(*written)
    assert (type(first), repr(vars(first))) == (Declined, repr(vars(replay)))
    assert first.__traceback__ is error.__traceback__
    assert first.retryable
    assert "Declined.lock" in first.__notes__[0]
    with pytest.raises(AttributeError, match="inside the step"):
        first.lock.locked()


def test_under_warn_the_first_run_keeps_the_original():
    error = caught(fail_with_a_lock)
    with pytest.warns(LossyValueWarning, match=r"Declined\.lock"):
        written = write_error(error, Settings())
    assert read_error(*written, error) is error


class Talkative(Exception):
    def __str__(self):
        return f"locked: {self.args[0].locked()}"


class Broken(Exception):
    def __str__(self):
        raise RuntimeError


def test_what_cannot_be_kept_never_hides_the_failure():
    """Here even the warning is an error."""
    talkative = replayed(Talkative(threading.Lock()))
    assert (isinstance(talkative, Talkative), str(talkative)) == (True, "locked: False")
    assert type(replayed(Broken())) is Broken
    circle = []
    circle += [circle, circle]
    copy = replayed(Declined("no", circle=circle, code=3), Settings(max_message_bytes=10_000))
    assert (type(copy), copy.code) == (Declined, 3)


@lossy
def test_a_large_attribute_is_left_out_and_the_others_stay():
    error = subprocess.CalledProcessError(3, "tool", b"x" * 100_000, b"err")
    body, details = write_error(error, Settings(max_message_bytes=1000))
    assert len(body + details) < 1000
    assert read_error(body, details).stderr == b"err"


def test_a_class_that_is_not_loaded_is_not_imported_and_its_bases_still_catch_it():
    body, details = write_error(Declined("no", retryable=True), REFUSE)
    copy = read_error(body, details.replace(b'"classes":[', b'"classes":["this:Gone",'))
    assert (type(copy).__name__, isinstance(copy, Declined), copy.retryable) == ("Gone", True, True)
    assert "this" not in sys.modules


@pytest.mark.parametrize("tag", ["typed", "http"])
def test_a_journal_cannot_have_another_class_called(tag):
    body, details = write_error(Declined("no", at="HERE"), REFUSE)
    forged = details.replace(b'"HERE"', json.dumps([tag, "threading:Event", "{}"]).encode())
    assert repr(read_error(body, forged).at) == "<not kept>"


def test_the_body_alone_gives_the_class_and_arguments():
    body, _ = write_error(KeyError("a"), REFUSE)
    assert json.loads(body) == ["builtins:KeyError", ["a"], "KeyError: 'a'"]
    assert repr(read_error(body, b"")) == "KeyError('a')"
