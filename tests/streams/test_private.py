import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import pytest
import redis

from guild.core.errors import InvalidValue, Unavailable
from guild.streams import private
from guild.streams.private import NoServer, PrivateServer, find_server
from tests.support.servers import server_program
from tests.support.waiting import wait_until

HOLDER = """
import os, signal, sys, redis
from pathlib import Path
from guild.streams.private import PrivateServer
server = PrivateServer(Path(sys.argv[1]), "shop")
url = server.acquire()
"""


@pytest.fixture(autouse=True)
def program(monkeypatch):
    path = shutil.which(server_program())
    monkeypatch.setenv("GUILD_REDIS_SERVER", path)
    return path


@pytest.fixture
def no_program(monkeypatch, tmp_path):
    monkeypatch.delenv("GUILD_REDIS_SERVER")
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def server(tmp_path):
    return PrivateServer(tmp_path, "shop")


@pytest.fixture
def short_tmp(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.fixture
def holder(tmp_path):
    """Starts a process that acquires the server, then runs some code."""
    with ExitStack() as stack:

        def start(code="print(url, flush=True); sys.stdin.read()"):
            command = [sys.executable, "-c", HOLDER + code, tmp_path]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            return stack.enter_context(subprocess.Popen(command, text=True, start_new_session=True, **pipes))

        yield start


@contextmanager
def held(server):
    url = server.acquire()
    try:
        with redis.Redis.from_url(url, decode_responses=True) as client:
            yield client
    finally:
        server.release()


def pid_behind(url):
    with redis.Redis.from_url(url.strip()) as client:
        return client.info()["process_id"]


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_data_outlives_the_server(server):
    with held(server) as client:
        assert server.is_running()
        client.set("order", 7)
    assert not server.is_running()
    with held(server) as client:
        assert client.get("order") == "7"


def test_it_is_durable_and_only_its_owner_can_reach_it(server, tmp_path):
    server.path.mkdir(parents=True, mode=0o755)
    with held(server) as client:
        wanted = {"port": "0", "appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
        assert client.config_get(*wanted) == wanted
        assert stat.S_IMODE((server.path / "redis.sock").stat().st_mode) == 0o600
    assert server.path == tmp_path / ".guild/shop"
    assert stat.S_IMODE(server.path.stat().st_mode) == 0o700
    assert (tmp_path / ".guild/.gitignore").read_text() == "*\n"


def test_it_stops_after_the_last_hold_in_a_process(server, tmp_path):
    other = PrivateServer(tmp_path, "shop")
    url = server.acquire()
    pid = pid_behind(url)
    assert server.acquire() == other.acquire() == url
    other.release()
    other.release()
    server.release()
    assert pid_behind(url) == pid
    server.release()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("other_id", ["shop2", "..", ".gitignore"])
def test_each_guild_has_a_server_of_its_own(server, tmp_path, other_id):
    other = PrivateServer(tmp_path, other_id)
    with held(server) as first, held(other) as second:
        first.set("mine", 1)
        assert second.get("mine") is None
    assert other.path.resolve().parent == tmp_path / ".guild"


def test_processes_that_start_together_share_one_server_until_all_are_killed(server, holder):
    *others, last = holders = [holder() for _ in range(4)]
    (url,) = {process.stdout.readline() for process in holders}
    pid = pid_behind(url)
    with held(server) as client:
        client.set("order", 7)
    for process in others:
        process.kill()
        process.wait()
    assert pid_behind(url) == pid
    last.kill()
    wait_until(lambda: not server.is_running())
    with held(server) as client:
        assert client.get("order") == "7"


def test_a_forked_child_keeps_the_server_after_its_parent(server, holder):
    parent = holder("""
if os.fork():
    server.release()
else:
    sys.stdin.readline()
    print(redis.Redis.from_url(url).ping(), flush=True)
""")
    assert parent.wait() == 0
    assert parent.communicate("\n")[0] == "True\n"
    wait_until(lambda: not server.is_running())


def test_a_forked_child_releases_only_its_own_copy(holder):
    parent = holder("""
if os.fork():
    os.wait()
    print(redis.Redis.from_url(url).ping())
server.release()
""")
    assert parent.communicate()[0] == "True\n"


def test_ctrl_c_leaves_the_server_to_a_holder_that_drains(holder):
    process = holder("""
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
client = redis.Redis.from_url(url)
print(url, flush=True)
signal.sigwait([signal.SIGINT])
client.blpop("nothing", 0.2)
print(client.info()["process_id"])
""")
    pid = pid_behind(process.stdout.readline())
    assert os.getsid(pid) != os.getsid(process.pid)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate()[0] == f"{pid}\n"


def test_an_acquire_that_meets_the_last_release_gets_a_working_server(server, tmp_path):
    def visit():
        with held(PrivateServer(tmp_path, "shop")) as client:
            client.incr("visits")
            return client.incr("visits")

    with ThreadPoolExecutor(1) as pool:
        for _ in range(15):
            server.acquire()
            visited = pool.submit(visit)
            server.release()
            last = visited.result()
    assert last == 30
    wait_until(lambda: not server.is_running())


def test_an_acquire_waits_for_a_server_that_is_stopping(server, holder):
    process = holder()
    old = pid_behind(process.stdout.readline())
    os.kill(old, signal.SIGSTOP)
    process.kill()
    wait_until(lambda: not server._is_free("holders.lock"))
    with ThreadPoolExecutor(1) as pool:
        acquired = pool.submit(server.acquire)
        os.kill(old, signal.SIGCONT)
        assert pid_behind(acquired.result()) != old
    server.release()


def test_a_killed_server_is_restarted_for_its_holders(server):
    with held(server) as client:
        for count in (1, 2, 3):
            assert client.incr("n") == count
            pid = client.info()["process_id"]
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda pid=pid: client.info()["process_id"] != pid, ignoring=redis.ConnectionError)
            wait_until(client.ping, ignoring=redis.ConnectionError)


def test_the_server_does_not_outlive_a_killed_supervisor(server):
    with held(server) as client:
        client.set("order", 7)
        os.kill(os.getsid(client.info()["process_id"]), signal.SIGKILL)
        wait_until(lambda: not server.is_running())
        with held(server) as again:
            assert again.get("order") == "7"


def test_a_server_that_nobody_keeps_is_replaced(server):
    with held(server) as client:
        client.set("order", 7)
        orphan = client.info()["process_id"]
        supervisor = os.getsid(orphan)
        # Stopping the whole group keeps the shell that would end the orphan from doing so.
        os.killpg(supervisor, signal.SIGSTOP)
        os.kill(supervisor, signal.SIGKILL)
        os.kill(orphan, signal.SIGCONT)
        try:
            wait_until(lambda: server._is_free("keeper.lock"))
            with held(server) as again:
                assert again.info()["process_id"] != orphan
                assert again.get("order") == "7"
        finally:
            os.killpg(supervisor, signal.SIGKILL)


def test_deleting_the_folder_starts_afresh_and_the_old_server_still_stops(server, tmp_path):
    old = pid_behind(server.acquire())
    shutil.rmtree(tmp_path / ".guild")
    with held(PrivateServer(tmp_path, "shop")) as client:
        assert client.info()["process_id"] != old
        server.release()

        def old_one_is_gone():
            with suppress(ProcessLookupError):
                return os.kill(old, 0)
            return True

        wait_until(old_one_is_gone)
        client.connection_pool.disconnect()
        assert client.ping()


@pytest.mark.parametrize(
    "name", ["deep/" * 60, "my shop #1 100%? é", "line\nbreak"], ids=["deep", "odd", "break"]
)
def test_any_folder_will_do(short_tmp, name):
    folder = short_tmp / name
    folder.mkdir(parents=True)
    server = PrivateServer(folder, "shop")
    address = Path(unquote(server.acquire().removeprefix("unix://")))
    with held(server) as client:
        assert client.ping()
        assert address.resolve() == server.path / "redis.sock"
    server.release()
    assert not list(short_tmp.glob("guild-*/*"))


def test_a_shortcut_is_not_put_where_others_could_change_it(short_tmp):
    folder = short_tmp / ("deep" * 30)
    folder.mkdir()
    shared = short_tmp / f"guild-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    with pytest.raises(Unavailable, match="only you can open"):
        PrivateServer(folder, "shop").acquire()


@pytest.mark.parametrize("variable", ["LANG", "LC_ALL", "LC_COLLATE"])
def test_it_starts_in_a_locale_that_is_not_installed(server, monkeypatch, variable):
    monkeypatch.delenv("LC_ALL", raising=False)
    monkeypatch.setenv(variable, "xx_YY.UTF-8")
    with held(server) as client:
        assert client.ping()


@pytest.mark.parametrize(
    ("header", "writer"),
    [
        (b"REDIS0099\xfa\x09redis-ver\x0699.1.0", "Redis 99.1"),
        (b"VALKEY999\xfa\x0avalkey-ver\x0699.1.0", "Valkey 99.1"),
    ],
)
def test_data_from_another_kind_of_server_is_named_and_left_alone(server, header, writer):
    with held(server):
        pass
    (file,) = server.path.glob("appendonlydir/*.base.rdb")
    file.write_bytes(header)
    with pytest.raises(Unavailable, match=f"written by {writer}, and .* Set GUILD_REDIS_SERVER"):
        server.acquire()
    assert file.read_bytes() == header


def test_damaged_data_is_reported_with_the_log_and_left_alone(server):
    with held(server) as client:
        client.set("order", 7)
    (file,) = server.path.glob("appendonlydir/*.incr.aof")
    good = file.read_bytes()
    file.write_bytes(b"damage\r\n" + good)
    with pytest.raises(Unavailable, match=r"(?s)will not start.*Bad file format"):
        server.acquire()
    assert not server.is_running()
    assert file.read_bytes() == b"damage\r\n" + good
    file.write_bytes(good)
    with held(server) as client:
        assert client.get("order") == "7"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("#!/bin/sh\necho out of tea; exit 3", r"out of tea\n.*ended with status 3"),
        ("not a program", "could not be run"),
    ],
)
def test_a_program_that_fails_is_reported(server, tmp_path, monkeypatch, text, complaint):
    monkeypatch.setenv("GUILD_REDIS_SERVER", str(script(tmp_path / "broken", text)))
    with pytest.raises(Unavailable, match=complaint):
        server.acquire()
    assert not server.is_running()


def test_a_program_that_never_listens_is_given_up_on(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GUILD_REDIS_SERVER", str(script(tmp_path / "mute", "#!/bin/sh\nexec sleep 60")))
    monkeypatch.setattr(private, "_START_SECONDS", 0.2)
    with pytest.raises(Unavailable, match="has not answered"):
        server.acquire()
    assert not server.is_running()


def test_a_folder_that_cannot_be_written_is_named(server, tmp_path):
    (tmp_path / ".guild").touch()
    with pytest.raises(Unavailable, match=r"Cannot keep a private server in .*\.guild/shop.*GUILD_URL"):
        server.acquire()


def test_with_no_program_it_says_how_to_install_one_and_writes_nothing(server, tmp_path, no_program):
    assert find_server() is None
    with pytest.raises(NoServer, match="apt install redis-server"):
        server.acquire()
    assert not list(tmp_path.iterdir())


def test_joining_a_running_server_needs_no_program(server, request):
    with held(server):
        request.getfixturevalue("no_program")
        with held(server) as client:
            assert client.ping()


def test_the_variable_wins_over_redis_and_redis_over_valkey(tmp_path, monkeypatch, program, no_program):
    for name in ("valkey-server", "redis-server"):
        (tmp_path / name).symlink_to(program)
        assert find_server() == tmp_path / name
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GUILD_REDIS_SERVER", "./valkey-server")
    assert find_server() == tmp_path / "valkey-server"


@pytest.mark.parametrize("name", ["missing", "."])
def test_a_wrong_variable_is_an_error_and_not_a_reason_to_fall_back(server, tmp_path, monkeypatch, name):
    monkeypatch.setenv("GUILD_REDIS_SERVER", str(tmp_path / name))
    with pytest.raises(InvalidValue, match=r"GUILD_REDIS_SERVER is .* not a program"):
        server.acquire()
