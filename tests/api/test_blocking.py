import asyncio
import gc
import inspect
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from flask import Flask
from pydantic import BaseModel

from guild import (
    Agent,
    AskTimeout,
    BlockingGuild,
    BrokerError,
    ChatRequest,
    Chunk,
    Context,
    DefinitionError,
    Guild,
    InvalidValue,
    Refused,
    Unavailable,
    UnknownAgent,
    User,
    UserProxyAgent,
    rpc,
)
from guild.streams.private import PrivateServer
from tests.support.guilds import spec_of
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


class Say(BaseModel):
    text: str


class Echo(Agent):
    @rpc
    async def say(self, message: Say, ctx: Context) -> Say:
        await ctx.agree()
        if message.text == "no":
            raise Refused("not that")
        if message.text == "wait":
            await ctx.sleep(3600)
        for word in message.text.split():
            await ctx.stream(word)
        return message

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        return f"{message.text} {await ctx.ask_user('Name?')}"


SPEC = spec_of(echo=Echo, proxy=(UserProxyAgent, {"properties": {"default_target": "echo"}}))


@contextmanager
def hosted(spec, url):
    stop, started = Future(), threading.Event()

    async def host():
        async with Guild.run(spec, url):
            started.set()
            await asyncio.wrap_future(stop)

    with ThreadPoolExecutor(1) as pool:
        hosting = pool.submit(asyncio.run, host())
        try:
            wait_until(lambda: started.is_set() or (hosting.done() and hosting.result()), 30)
            yield
        finally:
            stop.set_result(None)


@pytest.fixture
def guild(redis_url):
    with hosted(SPEC, redis_url), BlockingGuild.connect("test", redis_url) as guild:
        yield guild


def script(code, *arguments):
    prelude = "import os, sys, threading\nfrom guild import *\n"
    return [sys.executable, "-X", "dev", "-c", prelude + textwrap.dedent(code), *map(str, arguments)]


def run(code, *arguments):
    """Its output, once it has ended well and without a warning."""
    # Python warns of every fork in a process that has threads.
    environment = {**os.environ, "PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
    environment.pop("GUILD_URL", None)
    ended = subprocess.run(
        script(code, *arguments), capture_output=True, text=True, timeout=90, env=environment
    )
    # In development mode, asyncio also reports a callback that was slow.
    errors = [line for line in ended.stderr.splitlines() if not line.startswith("Executing <")]
    assert (ended.returncode, errors) == (0, [])
    return ended.stdout.split()


def client_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("guild-client")}


def test_it_has_every_call_of_the_async_client():
    guild = BlockingGuild.connect(SPEC, "memory://")
    for cls, blocking in ((Guild, guild), (User, guild.user("alice"))):
        public = {name for name in dir(cls) if not name.startswith("_")}
        assert public - set(dir(blocking)) <= {"run", "register", "register_instance"}
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if not name.startswith(("_", "register")):
                twin = getattr(type(blocking), name)
                assert not inspect.iscoroutinefunction(twin)
                assert (
                    inspect.signature(method).parameters.keys() <= inspect.signature(twin).parameters.keys()
                )


def test_answers_and_errors_come_back_as_they_are(guild):
    assert guild.ask("echo", Say(text="hi"), expect=Say) == Say(text="hi")
    assert len(guild.gather(["echo/a", "echo/b"], Say(text="hi")).replies) == 2
    with pytest.raises(Refused, match="not that"):
        guild.ask("echo", Say(text="no"))
    with pytest.raises(AskTimeout, match="echo/slow"):
        guild.ask("echo/slow", Say(text="wait"), timeout=0.05)
    with pytest.raises(UnknownAgent):
        guild.send("nobody", Say(text="hi"))
    with pytest.raises(InvalidValue):
        guild.user("default")


def test_an_answer_streams(guild):
    stream = guild.ask_stream("echo", Say(text="a b"), expect=Say)
    assert list(stream) == [Chunk("a"), Chunk("b")]
    assert stream.result() == Say(text="a b")
    with pytest.raises(Refused):
        list(guild.ask_stream("echo", Say(text="no")))


def test_a_listener_goes_on_after_a_timeout(guild):
    events = guild.listen("news", timeout=0.2)
    with pytest.raises(AskTimeout, match="No event"):
        next(events)
    for text in "ab":
        guild.publish("news", Say(text=text))
    assert [wait_until(lambda: next(events), ignoring=AskTimeout).payload["text"] for _ in "ab"] == ["a", "b"]


def test_another_thread_can_end_an_iteration(guild):
    events, first = guild.listen("news"), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(lambda: [first.set() for _ in events])
        guild.publish("news", Say(text="a"))
        assert first.wait(30)
        events.close()
        assert len(heard.result(30)) == 1


def test_a_user_takes_a_turn(guild):
    alice = guild.user("alice")
    events = alice.events(timeout=30)
    alice.send("Hello")
    (question,) = wait_until(alice.questions)
    alice.answer(question.id, "Alice")
    assert next(event for event in events if event.ends_turn).text == "Hello Alice"
    assert [entry.text for entry in alice.history()] == ["Hello", "Hello Alice"]
    alice.forget()
    assert alice.history() == []


def test_threads_share_one_client_from_its_first_call(guild, redis_url):
    shared, before, gate = BlockingGuild.connect("test", redis_url), client_threads(), threading.Barrier(16)

    def ask(number):
        gate.wait(30)
        return [shared.ask(f"echo/{number}", Say(text=f"{number}-{i}"))["text"] for i in range(5)]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == [[f"{n}-{i}" for i in range(5)] for n in range(16)]
    assert [thread.name for thread in client_threads() - before].count("guild-client") == 1
    shared.close()


def test_closing_ends_the_calls_that_wait(guild):
    agreed, events = threading.Event(), guild.listen("news")
    with ThreadPoolExecutor(2) as pool:
        waiting = [
            pool.submit(next, events),
            pool.submit(guild.ask, "echo", Say(text="wait"), on_agree=agreed.set),
        ]
        assert agreed.wait(30)
        guild.close()
        for call in waiting:
            with pytest.raises(BrokerError, match="closed"):
                call.result(30)
    with pytest.raises(BrokerError, match="closed"):
        guild.directory()


def test_a_call_from_on_agree_is_refused_and_does_not_hang(guild, caplog):
    guild.ask("echo", Say(text="hi"), on_agree=guild.directory)
    wait_until(lambda: DefinitionError.__name__ in caplog.text)


@pytest.mark.one_shard
def test_a_client_closes_once_nothing_refers_to_it(redis_url):
    before = client_threads()
    events = BlockingGuild.connect(SPEC, redis_url).listen("news")
    gc.collect()
    assert events.start() == "0"
    del events
    wait_until(lambda: [gc.collect()] and client_threads() <= before)


def test_a_failed_first_call_does_not_spoil_the_next():
    with RedisServer() as server:
        server.stop()
        guild = BlockingGuild.connect(SPEC, server.url)
        with pytest.raises(Unavailable):
            guild.directory()
        server.start()
        with guild:
            assert "echo" in guild.directory()


def test_a_forked_child_leaves_the_parent_its_connections(guild, redis_url):
    code = """
        import gc, redis
        guild, admin = BlockingGuild.connect("test", sys.argv[1]), redis.from_url(sys.argv[1])
        say = lambda text: guild.ask("echo", RawMessage("Say", {"text": text}))["text"]
        connected = lambda: {client["id"] for client in admin.client_list()}
        others = connected()
        alice, events = guild.user("alice"), guild.listen("news", timeout=30)
        say("first")
        mine = connected() - others
        for ending in ("close", "drop", "exit"):
            if not os.fork():
                print(say(ending), alice.history())
                try:
                    next(events)
                except BrokerError:
                    print("refused")
                if ending == "close":
                    guild.close()
                if ending == "drop":
                    del guild, alice, events
                    gc.collect()
                sys.exit()
            assert os.wait()[1] == 0
            assert say("again") == "again" and mine and mine <= connected()
        guild.publish("news", RawMessage("Say", {}))
        print(next(events).type)
    """
    expected = "close [] refused drop [] refused exit [] refused Say"
    assert " ".join(run(code, redis_url)) == expected


@pytest.fixture
def guild_file(tmp_path):
    file = tmp_path / "guild.yaml"
    file.write_text("id: own\nagents: [{id: proxy, class_name: guild.UserProxyAgent}]\n")
    return file


def test_the_private_server_outlives_a_child_and_stops_with_the_parent(guild_file):
    code = """
        guild = BlockingGuild.connect(sys.argv[1])
        guild.publish("news", RawMessage("Parent", {}))
        if not os.fork():
            with guild:
                guild.publish("news", RawMessage("Child", {}))
            sys.exit()
        assert os.wait()[1] == 0
        events = guild.listen("news", after="0", timeout=30)
        print(next(events).type, next(events).type)
    """
    assert run(code, guild_file) == ["Parent", "Child"]
    assert not PrivateServer(guild_file.parent, "own").is_running()


def test_a_thread_can_call_after_the_main_thread_has_ended(guild_file):
    code = """
        guild = BlockingGuild.connect(sys.argv[1])
        def late():
            threading.main_thread().join()
            print(len(guild.directory()))
        threading.Thread(target=late).start()
    """
    assert run(code, guild_file) == ["1"]


def test_ctrl_c_ends_a_wait_and_leaves_the_client_usable(guild, redis_url):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        guild = BlockingGuild.connect("test", sys.argv[1])
        try:
            wait = RawMessage("Say", {"text": "wait"})
            guild.ask("echo/slow", wait, timeout=3600, on_agree=lambda: print("waiting", flush=True))
        except KeyboardInterrupt:
            print(guild.ask("echo", RawMessage("Say", {"text": "usable"}))["text"])
    """
    with subprocess.Popen(script(code, redis_url), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[0], process.returncode) == ("usable\n", 0)
        finally:
            process.kill()


@pytest.mark.parametrize("before_the_fork", ["", "guild.directory()\n"], ids=["as written", "used early"])
@pytest.mark.one_shard
def test_the_documented_flask_route_under_gunicorn(redis_url, tmp_path, before_the_fork):
    route = re.search(r"```python\n(.*?)```", (ROOT / "docs/blocking.md").read_text(), re.DOTALL)[1]
    (tmp_path / "app.py").write_text(route + before_the_fork)
    signer = Flask("signer")
    signer.secret_key = "a secret"
    sessions = signer.session_interface.get_signing_serializer(signer)
    with hosted(ROOT / "config/support.yaml", redis_url), socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--preload --workers 2 --threads 4 --no-control-socket --bind fd://{listener.fileno()}"
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "--pythonpath", tmp_path, "app:app"],
            cwd=ROOT,
            env={**os.environ, "GUILD_URL": redis_url, "FLASK_SECRET_KEY": signer.secret_key},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )

        def chat(number):
            return client.post(
                f"http://127.0.0.1:{listener.getsockname()[1]}/chat",
                json={"text": f"order {number}"},
                headers={"Cookie": f"session={sessions.dumps({'user_id': f'user{number}'})}"},
            ).json()["answer"]

        try:
            with httpx.Client(timeout=60, trust_env=False) as client, ThreadPoolExecutor(8) as pool:
                answers = list(pool.map(chat, range(500, 532)))
        finally:
            server.terminate()
            log = server.communicate(timeout=60)[1]
    assert answers == [f"You have no order {number}." for number in range(500, 532)]
    assert server.returncode == 0
    assert not re.search("Traceback|ERROR|WARNING", log), log
