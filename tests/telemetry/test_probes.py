import signal
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from guild import Guild
from guild.api.operations import probe_target
from guild.cli.commands.run import _children
from guild.core.errors import InvalidValue
from guild.core.extras import install_hint
from guild.telemetry.probes import serving_probes
from tests.cli.agents import Account, Deposit, Hold
from tests.support.gateways import bearer, serving
from tests.support.guilds import spec_of
from tests.support.ports import HOST
from tests.support.processes import PATIENCE, run_guild
from tests.support.relay import Relay
from tests.support.waiting import eventually
from tests.telemetry.mill import Mill, Trouble


@pytest.fixture
async def http(port):
    async with httpx.AsyncClient(
        base_url=f"http://{HOST}:{port}", timeout=PATIENCE, trust_env=False
    ) as client:
        yield client


async def until_probes(http, *, live, ready):
    async def answered():
        assert [(await http.get(path)).status_code for path in ("/healthz", "/readyz")] == [live, ready]
        return True

    await eventually(answered, PATIENCE, ignoring=httpx.ConnectError)


async def scrape(http, path="/metrics", **options):
    """Each value under its name and its labels' values, the guild's aside: `guild_agent_backlog mill`."""
    text = (await http.get(path, **options)).raise_for_status().text
    return {
        " ".join([sample.name, *(v for k, v in sample.labels.items() if k != "guild")]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_only_readiness_fails_while_redis_is_away(redis_server, redis_url, port, http):
    with Relay(redis_server) as relay:
        guild = Guild.run(spec_of(account=Account), relay.url)
        async with serving_probes(probe_target(guild), HOST, port):
            await until_probes(http, live=200, ready=503)
            async with guild:
                await until_probes(http, live=200, ready=200)
                relay.refuse()
                relay.cut()
                await until_probes(http, live=200, ready=503)
                figures = await scrape(http)
                assert (figures["guild_up"], figures["guild_worker_ready"]) == (0, 0)
                assert "guild_agent_backlog account" not in figures
                relay.resume()
                await until_probes(http, live=200, ready=200)
                assert (await scrape(http))["guild_up"] == 1


async def test_metrics_show_the_worker_and_the_guild(redis_url, port, http, tmp_path):
    spec = spec_of(
        settings={"attempts": 2, "partitions": 4},
        account=(Account, {"concurrency": 1}),
        mill=Mill,
        closed=Account,
    )
    guild = Guild.run(spec, redis_url, agents=["account", "mill"])
    async with serving_probes(probe_target(guild), HOST, port), guild:
        for key in "abc":
            await guild.send(f"account/{key}", Hold(gate=tmp_path / "gate"))
        await guild.send("closed", Deposit(amount=1))
        await guild.send("mill/a", Trouble(kind="fail"))
        await guild.send("mill/b", Trouble(kind="sleep"))
        expected = {
            "guild_worker_ready": 1,
            "guild_worker_partitions account": 4,
            "guild_worker_running account": 1,
            "guild_worker_runnable account": 2,
            "guild_worker_instances account": 3,
            "guild_worker_blocked mill": 1,
            "guild_workers": 1,
            "guild_dead_letters": 1,
            "guild_stuck unhosted": 1,
            "guild_stuck retrying": 0,
            "guild_agent_workers closed": 0,
            "guild_agent_backlog account": 3,
            "guild_agent_waiting mill": 1,
            "guild_agent_dead_letters mill": 1,
            "guild_agent_attempts_total mill retried": 1,
            "guild_agent_attempts_total mill dead": 1,
            "guild_agent_attempts_total account dead": 0,
        }

        async def shown():
            figures = await scrape(http)
            assert {name: figures[name] for name in expected} == expected
            return figures

        try:
            figures = await eventually(shown, PATIENCE)
        finally:
            (tmp_path / "gate").touch()
        assert figures["guild_agent_oldest_age_seconds closed"] > 0
        own = {name for name in figures if name.startswith(("guild_worker_", "process_"))}
        assert set(await scrape(http, "/metrics/worker")) == own
        assert (await http.get("/other")).status_code == 404


async def test_a_draining_worker_without_extras_is_live_and_not_ready(
    bank, redis_url, processes, port, http, tmp_path, without_extra
):
    worker = processes.worker(bank, "--probe-port", port, url=redis_url, env=without_extra)
    await until_probes(http, live=200, ready=200)
    refusal = await http.get("/metrics")
    assert (refusal.status_code, install_hint("otel") in refusal.text) == (501, True)
    async with Guild.connect("bank", redis_url) as guild:
        await guild.send("account", Hold(gate=tmp_path / "gate"))
    await eventually((tmp_path / "gate.reached").exists, PATIENCE)
    worker.signal(signal.SIGTERM)
    await until_probes(http, live=200, ready=503)
    (tmp_path / "gate").touch()
    assert worker.wait() == 0


async def test_liveness_fails_once_the_loop_is_blocked_past_its_limit(
    bank, redis_url, processes, port, http, tmp_path
):
    bank.write_text(bank.read_text().replace("lease: 60s", "lease: 2s, blocked_loop_limit: 2s"))
    processes.start("run", bank, url=redis_url, env={"GUILD_PROBE_PORT": port})
    await until_probes(http, live=200, ready=200)
    async with Guild.connect("bank", redis_url) as guild:
        await guild.send("account", Hold(gate=tmp_path / "gate", blocking=True))
    await until_probes(http, live=503, ready=503)
    (tmp_path / "gate").touch()
    await until_probes(http, live=200, ready=200)


def test_run_gives_each_worker_the_next_port():
    children = _children("bank.yaml", 2, None, "::1", 9000)
    assert [child.command[-4:-2] for child in children] == [
        ["--probe-host=::1", "--probe-port=9000"],
        ["--probe-host=::1", "--probe-port=9001"],
    ]
    for http, probe_port in (9001, 9000), (None, 65535):
        with pytest.raises(InvalidValue, match="Choose another --probe-port"):
            _children("bank.yaml", 2, http, "::1", probe_port)


def test_a_port_in_use_is_a_bad_call(bank):
    with socket.create_server((HOST, 0)) as taken:
        result = run_guild("worker", bank, "--probe-port", taken.getsockname()[1], url="memory://")
    assert (result.returncode, "Choose another --probe-port" in result.stderr) == (2, True)


async def test_the_gateway_shows_the_guilds_metrics_to_operators(redis_url):
    async with Guild.run(spec_of(account=Account), redis_url) as guild, serving("test", redis_url) as site:
        await guild.send("account", Deposit(amount=1))
        await guild.wait_idle()
        refused = [await site.http.get("/metrics", headers=headers) for headers in ({}, bearer("alice"))]
        assert [response.status_code for response in refused] == [401, 403]
        figures = await scrape(site.http, headers=bearer("prometheus", operator=True))
    assert figures["guild_agent_attempts_total account ok"] == 1
