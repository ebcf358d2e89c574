"""The kinds of fault. Each strikes, lasts a while and heals, and returns False if it missed."""

import asyncio
import signal
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import redis

from tests.faults.chaos.stage import CLIENT, KEYS, LEASE, VISITOR, WORKERS
from tests.support.waiting import eventually

_FALSE_STARTS = 15


async def kill_worker(stage, seat, chance):
    stage.dismiss(seat)
    await stage.start(seat)


async def freeze_worker(stage, seat, chance):
    stage.workers[seat].signal(signal.SIGSTOP)
    await asyncio.sleep(LEASE * chance.uniform(1.2, 3))
    stage.workers[seat].signal(signal.SIGCONT)


async def replace_worker(stage, seat, chance):
    await _leave(stage, seat)
    await stage.start(seat)


async def visit(stage, seat, chance):
    await stage.start(seat)
    await asyncio.sleep(chance.uniform(0, 1))
    await _leave(stage, seat)


async def _leave(stage, seat):
    stage.serving.discard(seat)
    if code := await asyncio.to_thread(stage.workers[seat].stop):
        stage.problems.append(f"worker: {seat} left with exit code {code}")
    stage.dismiss(seat, may_have_ended=True)


async def cut_link(stage, seat, chance):
    relay = stage.relays[seat]
    struck = relay.connections > 0
    await asyncio.to_thread(relay.refuse)
    await asyncio.to_thread(relay.cut)
    await asyncio.sleep(chance.choice((0, 0, LEASE / 2, LEASE * 2)))
    await asyncio.to_thread(relay.resume)
    return struck


async def silence_link(stage, seat, chance):
    """What was under way arrives late: for a worker, after its partitions have moved."""
    relay = stage.relays[seat]
    struck = relay.connections > 0
    await asyncio.to_thread(relay.go_silent)
    await asyncio.sleep(LEASE * chance.uniform(2, 4))
    await asyncio.to_thread(relay.resume)
    return struck


async def delay_commit(stage, seat, chance):
    """Silence a worker that has work in hand, until others have taken that over and finished it."""
    worker, relay = stage.workers[seat].worker_id, stage.relays[seat]

    async def has_work():
        # Twice, so that the worker has had time to read it.
        before = await stage.backlog_of(worker)
        await asyncio.sleep(0.1)
        return before and await stage.backlog_of(worker)

    async def has_none():
        return not await stage.backlog_of(worker)

    try:
        await eventually(has_work, 10, ignoring=redis.ConnectionError)
        await asyncio.to_thread(relay.go_silent)
        await eventually(has_none, 10, ignoring=redis.ConnectionError, interval=0.1)
        await asyncio.sleep(LEASE)
    except AssertionError:
        return False
    finally:
        await asyncio.to_thread(relay.resume)


async def drop_reply(patterns, stage, seat, chance):
    sprung = stage.relays[seat].drop_reply(chance.choice(patterns))
    return await asyncio.to_thread(sprung.wait, 2)


async def cut_everyone(stage, seat, chance):
    await stage.call("CLIENT", "KILL", "TYPE", "normal")


async def flush_scripts(stage, seat, chance):
    await stage.call("SCRIPT", "FLUSH")


async def kill_redis(stage, seat, chance):
    server = await asyncio.to_thread(lambda: stage.primary)
    await asyncio.to_thread(server.kill)
    await asyncio.sleep(chance.uniform(0, 2 * LEASE))
    await asyncio.to_thread(server.start)
    # Or a start would take longer and longer, since it reads the whole append-only file.
    await eventually(lambda: stage.call("PING"))
    if "aof_rewrite_in_progress:0" in await stage.call("INFO", "persistence"):
        await stage.call("BGREWRITEAOF")
    if stage.is_cluster:
        await asyncio.to_thread(stage.servers.settle)
    await _work_resumes(stage)


async def _work_resumes(stage):
    """Or the next fault of the server might strike before any worker has come back to it."""
    counts = set()

    async def has_risen():
        counts.add(await stage.handled())
        return len(counts) > 1

    await eventually(has_risen, 60, ignoring=redis.RedisError, interval=0.05)


async def fail_over_as_planned(stage, seat, chance):
    """The replica is in step, so the model excuses no loss."""
    shard = [stage.aim.prefix] if stage.is_cluster else []
    await asyncio.to_thread(stage.servers.failover, *shard)


async def fail_over(crash, stage, seat, chance):
    """The replica lags. Without the crash, the old primary stays up beside the new one."""
    servers, old = stage.servers, stage.primary
    how = [stage.aim.prefix, "FORCE" if crash else "TAKEOVER"] if stage.is_cluster else []
    with stage.failing_over():
        replica = await asyncio.to_thread(servers.hold_back, old)
        await asyncio.sleep(chance.uniform(0.1, 0.6))
        if crash:
            await asyncio.to_thread(old.kill)
        await asyncio.to_thread(servers.failover, *how)
    await asyncio.to_thread(servers.let_follow, replica)
    if crash:
        await asyncio.to_thread(old.start)
    await asyncio.to_thread(servers.settle)


async def move_slot(stage, seat, chance):
    """The move has false starts, since only the first commits after a start get to run.

    While a slot moves, Redis starts a script only if all its keys exist, and then refuses it any key that
    it has emptied. The first commit that needs a new key holds up its worker until the move ends.
    """
    target = await asyncio.to_thread(lambda: stage.other_shard)
    move = await asyncio.to_thread(stage.servers.begin_move, stage.aim.prefix, target)
    for _ in range(_FALSE_STARTS):
        await asyncio.sleep(chance.uniform(0.005, 0.02))
        await asyncio.to_thread(move.abandon)
        await asyncio.sleep(chance.uniform(0.03, 0.08))
        await asyncio.to_thread(move.begin)
    for _ in range(chance.randint(1, 8)):
        await asyncio.sleep(chance.uniform(0, 0.1))
        await asyncio.to_thread(move.move_keys, chance.randint(1, 20))
    await asyncio.to_thread(move.finish)
    await asyncio.to_thread(stage.servers.settle)


class Fault(NamedTuple):
    name: str
    strike: Callable
    part: str
    """Faults overlap unless they have the same part and seat."""
    seats: tuple[str, ...]
    weights: dict[str, int]
    """By family of topologies."""


def _weights(single=0, cluster=0, sentinel=0, restarts=0):
    return {
        "single": single,
        "cluster": cluster,
        "sentinel": sentinel,
        "restarts": restarts,
        "shards": cluster,
    }


_LINKS, _SERVER = (*WORKERS, CLIENT), ("server",)

# Bytes that mark a command as a handler's last commit, a read, a heartbeat or a claim.
_WORKER_COMMANDS = ("XDEL", "XDEL", "XREAD", "HMGET", KEYS.heartbeats)

FAULTS = (
    Fault("SIGKILL of a worker", kill_worker, "process", WORKERS, _weights(4, 6, 6)),
    Fault("SIGSTOP past the lease", freeze_worker, "process", WORKERS, _weights(4, 8, 8)),
    Fault("a worker leaves and joins", replace_worker, "process", WORKERS, _weights(1, 1, 1)),
    Fault("a worker joins and leaves", visit, "process", (VISITOR,), _weights(1, 1, 1)),
    Fault("commit delayed past a takeover", delay_commit, "process", WORKERS[:1], _weights(1)),
    Fault("cut connections", cut_link, "link", _LINKS, _weights(4)),
    Fault("silent link", silence_link, "link", _LINKS, _weights(4)),
    Fault("dropped reply", partial(drop_reply, _WORKER_COMMANDS), "trap", WORKERS, _weights(4)),
    Fault("dropped reply to a checkpoint", partial(drop_reply, ["origin"]), "trap", WORKERS, _weights(2)),
    Fault("dropped reply to a send", partial(drop_reply, ["XADD"]), "trap", (CLIENT,), _weights(2)),
    Fault("all connections cut", cut_everyone, "redis", _SERVER, _weights(1, 3, 2, 1)),
    Fault("SCRIPT FLUSH", flush_scripts, "redis", _SERVER, _weights(1, 2, 1, 1)),
    Fault("SIGKILL of Redis", kill_redis, "redis", _SERVER, _weights(2, 1, 0, 4)),
    Fault("Cluster slot moving", move_slot, "redis", _SERVER, _weights(0, 3)),
    Fault("planned failover", fail_over_as_planned, "redis", _SERVER, _weights(0, 1, 1)),
    Fault("failover after a crash", partial(fail_over, True), "redis", _SERVER, _weights(0, 1, 1)),
    Fault("failover to a lagging replica", partial(fail_over, False), "redis", _SERVER, _weights(0, 1, 1)),
)


def schedule(plan):
    """Faults with their seats, without end. Each kind comes once before any comes twice."""
    chance = plan.chance("schedule")
    kinds = [f for f in FAULTS if f.weights[plan.family] and f.name in (plan.only or [f.name])]
    # Those that only this topology has go first, so that even the shortest run has them.
    deck = sorted(chance.sample(kinds, len(kinds)), key=lambda fault: fault.weights["single"] > 0)
    while True:
        yield from ((fault, chance.choice(fault.seats)) for fault in deck)
        deck = [fault for fault in kinds for _ in range(fault.weights[plan.family])]
        chance.shuffle(deck)
