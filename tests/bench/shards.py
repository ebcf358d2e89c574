"""`make bench-shards`: what shards cost Redis, and how evenly they load a Cluster. Linux only.

One worker drains a backlog that is spread evenly over 1,000 keys. A relay counts each message in its state,
and sends it on to a ledger, which does the same. So a message costs two handlers and the send between them.
*Within* a shard, the ledger has the relay's key. *Across* shards, it has the next key.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict

from guild.core.shards import shard_of
from guild.streams.keys import Keys
from tests.bench.rig import CONTENDER, Rig, handling_seconds, redis_cpu_seconds
from tests.bench.workload import KEYS
from tests.support.processes import GuildProcess
from tests.support.servers import RedisServer
from tests.support.topologies import Cluster
from tests.support.waiting import wait_until

# The relay's class, and how many keys further on its ledger is.
ROUTES = {"within": ("Passer", 0), "across": ("Crosser", 1)}
CASES = [(1, "within"), (4, "within"), (4, "across"), (16, "within"), (16, "across")]
LEDGER = {"id": "ledger", "class_name": CONTENDER + "Ledger"}
NOISE = 1.15
NODES, MOST_PER_NODE = 4, 0.4


def share_crossing(shards, route):
    ledger_keys = [(key + ROUTES[route][1]) % KEYS for key in range(KEYS)]
    return statistics.mean(
        shard_of(str(a), shards) != shard_of(str(b), shards) for a, b in enumerate(ledger_keys)
    )


def drain(rig, shards, count):
    """Run a worker until the ledgers have every message, and return its CPU time."""
    counts = [Keys("bench", shard, shards).counts for shard in range(shards)]
    with GuildProcess.worker(rig.file, url=rig.server.url) as worker:

        def ended():
            return (
                not worker.alive or sum(int(rig.redis.hget(key, "ledger:ok") or 0) for key in counts) >= count
            )

        wait_until(ended, timeout=900, interval=0.2)  # Seldom, since Redis's time for this counts too.
        assert worker.alive, "The worker has ended."
        return handling_seconds(worker)


def check(clients, route, count):
    """Every relay and every ledger has counted exactly its own messages."""
    for agent, stride in (("main", 0), ("ledger", ROUTES[route][1])):
        states = [
            (int(key), json.loads(state))
            for client in clients
            for name in client.keys(f"guild:*:state:{agent}:*")
            for key, state in client.hgetall(name).items()
        ]
        sent = {(key + stride) % KEYS: range(key, count, KEYS) for key in range(min(KEYS, count))}
        assert len(states) == len(sent), (agent, len(states))
        for key, state in states:
            assert state == {"count": len(sent[key]), "total": sum(sent[key])}, (agent, key, state)


def cost(rig, shards, route, options):
    """Microseconds per message, of Redis and of the worker. Redis's include the worker's joining."""
    count = options.messages
    rig.declare(CONTENDER + ROUTES[route][0], [LEDGER], shards)
    rig.fill(count, KEYS, shards)
    rig.redis.config_resetstat()
    before = redis_cpu_seconds(rig.redis)
    worker_us = drain(rig, shards, count) / count * 1e6
    redis_us = (redis_cpu_seconds(rig.redis) - before) / count * 1e6
    print(
        f"{shards} shards, {route}: {redis_us:.1f} µs of Redis, {worker_us:.1f} µs of the worker",
        file=sys.stderr,
    )
    if options.commands:
        for name, each in sorted(rig.redis.info("commandstats").items(), key=lambda item: -item[1]["usec"])[
            :10
        ]:
            print(
                f"    {name}: {each['calls']:,} calls, {each['usec'] / count:.2f} µs a message",
                file=sys.stderr,
            )
    check([rig.redis], route, count)
    return redis_us, worker_us


def compare_costs(folder, options):
    """Print the table, and return whether every target was met."""
    samples = defaultdict(list)
    with RedisServer() as server:
        rig = Rig(server, folder)
        for case in CASES * options.rounds:
            samples[case].append(cost(rig, *case, options))
    redis, worker = (
        {case: statistics.median(run[n] for run in samples[case]) for case in CASES} for n in (0, 1)
    )
    crossing = (redis[4, "across"] - redis[4, "within"]) / share_crossing(4, "across")

    print(f"\nCPU time per message, as medians of {options.rounds} rounds of {options.messages:,} messages")
    print("\n| Shards | Route | Crossing | Worker | Redis (lowest to highest) | Target | Met |")
    print("|---|---|---|---|---|---|---|")
    all_met = True
    for case in CASES:
        share, runs = share_crossing(*case), [run[0] for run in samples[case]]
        bound = (redis[1, "within"] + share * crossing) * NOISE
        all_met &= (met := redis[case] <= bound)
        verdict = f"<= {bound:.1f} µs | {'yes' if met else 'NO'}" if case[0] > 1 else "none | "
        figures = f"{worker[case]:.1f} µs | {redis[case]:.1f} µs ({min(runs):.1f} to {max(runs):.1f})"
        print(f"| {case[0]} | {case[1]} | {share:.0%} | {figures} | {verdict} |")
    print(f"\nOne crossing costs Redis {crossing:.1f} µs more, as measured at 4 shards.")
    print(f"A target is one shard's cost, that for the share that crosses, and {NOISE - 1:.0%} for noise.")
    return all_met


def compare_nodes(folder, options):
    """Print each node's share of the time, with the client's sends, and return whether it is even enough."""
    with Cluster(NODES, appendonly=False) as cluster:
        rig, clients = Rig(cluster, folder), [node.client() for node in cluster.nodes]
        rig.declare(CONTENDER + ROUTES["across"][0], [LEDGER], NODES)
        before = [redis_cpu_seconds(client) for client in clients]
        rig.send_backlog(options.messages, KEYS)
        drain(rig, NODES, options.messages)
        used = [redis_cpu_seconds(client) - start for client, start in zip(clients, before, strict=True)]
        check(clients, "across", options.messages)
    shares = [each / sum(used) for each in used]
    met = max(shares) <= MOST_PER_NODE
    print(f"\n| {NODES} shards on {NODES} primaries | Measured | Target | Met |\n|---|---|---|---|")
    measured = ", ".join(f"{share:.0%}" for share in shares)
    print(f"| Shares of Redis's CPU time | {measured} | <= {MOST_PER_NODE:.0%} | {'yes' if met else 'NO'} |")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--commands", action="store_true", help="show Redis's slowest commands, by the wall clock"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [compare_costs(folder, options), compare_nodes(folder, options)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
