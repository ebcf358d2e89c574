"""`guild worker` and `guild run`."""

import gc
import os
import sys
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from guild.cli import loop, shutdown
from guild.cli.internals import connection_of, worker_of
from guild.cli.options import FileArgument, UrlOption
from guild.cli.servers import MEMORY, holding_server
from guild.core.errors import InvalidValue

if TYPE_CHECKING:
    from guild.worker.supervisor import Child

_ProbeHostOption = Annotated[
    str,
    typer.Option(
        envvar="GUILD_PROBE_HOST", metavar="HOST", help="The probes' address. In a container, 0.0.0.0."
    ),
]


def _probe_port_option(text: str) -> Any:
    return typer.Option(envvar="GUILD_PROBE_PORT", min=1, max=65535, metavar="PORT", help=text)


def worker(
    file: FileArgument,
    agents: Annotated[
        list[str] | None,
        typer.Option("--agent", metavar="ID", help="Host only this agent. May be repeated."),
    ] = None,
    shards: Annotated[
        list[int] | None,
        typer.Option("--shard", metavar="N", help="Serve only this shard, counting from 0. May be repeated."),
    ] = None,
    probe_port: Annotated[
        int | None, _probe_port_option("Serve /healthz, /readyz and /metrics on this port.")
    ] = None,
    probe_host: _ProbeHostOption = "127.0.0.1",
    url: UrlOption = None,
) -> None:
    """Run one worker in this very process, as under systemd or Kubernetes."""
    loop.run(_work(file, url, agents or None, shards or None, probe_host, probe_port), log_level="info")


async def _work(
    file: str,
    url: str | None,
    agents: list[str] | None,
    shards: list[int] | None,
    probe_host: str,
    probe_port: int | None,
) -> None:
    import asyncio

    from guild.api.guild import Guild
    from guild.spec.files import load_spec
    from guild.telemetry.configuration import trace_as_configured

    spec = load_spec(file)
    trace_as_configured(spec.id)
    guild = Guild.run(spec, url, agents=agents, shards=shards)

    async def serve() -> None:
        async with AsyncExitStack() as exits:
            if probe_port:
                from guild.api.operations import probe_target
                from guild.telemetry.probes import serving_probes

                await exits.enter_async_context(serving_probes(probe_target(guild), probe_host, probe_port))
            await exits.enter_async_context(holding_server(spec, url, memory_will_do=False))
            await exits.enter_async_context(guild)
            hosting = worker_of(guild)
            # The default thresholds make the collector walk every queued message many times.
            gc.freeze()
            gc.set_threshold(50_000, 20, 20)
            with suppress(asyncio.CancelledError):
                await hosting.wait()

    await shutdown.serve_until_signalled(serve, patience=shutdown.time_to_drain(spec.settings))


def run(
    file: FileArgument,
    workers: Annotated[
        int, typer.Option("--workers", "-w", min=1, metavar="N", help="How many worker processes.")
    ] = 1,
    http: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="PORT", help="Run the gateway too, on this port.")
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when the guild's file or code changes.")
    ] = False,
    probe_port: Annotated[
        int | None, _probe_port_option("The first worker's port for probes. Each further one takes the next.")
    ] = None,
    probe_host: _ProbeHostOption = "127.0.0.1",
    url: UrlOption = None,
) -> None:
    """Run worker processes, and restart those that die."""
    children = _children(file, workers, http, probe_host, probe_port)
    loop.run(_supervise(file, url, children, reload=reload), log_level="info")


def _children(
    file: str, workers: int, http: int | None, probe_host: str, probe_port: int | None
) -> list["Child"]:
    from guild.worker.supervisor import Child

    if probe_port and (probe_port + workers > 65536 or http in range(probe_port, probe_port + workers)):
        raise InvalidValue(
            f"The workers' probes need the ports {probe_port} to {probe_port + workers - 1}, "
            "which must be below 65536 and apart from --http. Choose another --probe-port."
        )
    children = []
    for n in range(workers):
        probes = [f"--probe-host={probe_host}", f"--probe-port={probe_port + n}"] if probe_port else []
        children.append(Child(f"worker-{n + 1}", _command("worker", *probes, "--", file)))
    if http:
        gateway = _command("gateway", "--port", str(http), "--", file)
        children.append(Child("gateway", gateway, essential=True))
    return children


def _command(*arguments: str) -> list[str]:
    # A child may import from the working folder only if this process does.
    isolation = [] if sys.path[0] == os.getcwd() else ["-P"]
    return [sys.executable, *isolation, "-m", "guild", *arguments]


async def _supervise(file: str, given_url: str | None, children: list["Child"], *, reload: bool) -> None:
    from guild.api.guild import Guild
    from guild.cli.reload import valid_changes
    from guild.core.log import get_logger
    from guild.spec.files import load_spec
    from guild.worker.supervisor import Supervisor

    spec = load_spec(file)
    log, alone = get_logger(guild=spec.id), len(children) == 1
    patience = shutdown.time_to_drain(spec.settings)

    async def serve() -> None:
        async with AsyncExitStack() as exits:
            url = await exits.enter_async_context(holding_server(spec, given_url, memory_will_do=alone))
            shards = []
            if url != MEMORY:
                shards = connection_of(await exits.enter_async_context(Guild.connect(spec, url))).shards
            elif not alone:
                raise InvalidValue(
                    "Processes cannot share memory://. Give a server's URL, or run one worker without --http."
                )
            lifeline = exits.enter_context(shutdown.lifeline())
            # Not in the arguments, where every user of the machine could read the URL's password.
            env = {**os.environ, shutdown.LIFELINE: str(lifeline), **({"GUILD_URL": url} if url else {})}
            changes = valid_changes(spec, _command("validate", "--", file), log)
            exits.push_async_callback(changes.aclose)
            while True:
                async with Supervisor(
                    children, shards, log, env=env, pass_fds=[lifeline], patience=patience
                ) as supervisor:
                    if not reload:
                        raise typer.Exit(await supervisor.wait())
                    await anext(changes)

    await shutdown.serve_until_signalled(serve, patience=patience + spec.settings.redis_timeout)
