"""What a failed run leaves behind, beside the logs of its workers and faults."""

from contextlib import suppress

import redis

_READS = {"hash": ("HGETALL",), "zset": ("ZRANGE", 0, -1, "WITHSCORES"), "stream": ("XRANGE", "-", "+")}

# Every other kind of key is a log or a marker, of which there is much and little to learn from.
_TELLING = {"meta", "workers", "heartbeats", "leases", "counts", "timers", "timer-data", "waiting", "dead"}
_TELLING |= {"inbox", "state", "progress", "journal", "outbox", "outboxes", "marks"}


def kind_of(key):
    return key.partition("}:")[2].partition(":")[0]


def keep_evidence(stage, folder):
    """Write a file for each server: its log, and the books and unfinished work that it holds."""
    if stage.servers is None:
        return
    servers = getattr(stage.servers, "servers", [stage.servers])
    for server in (*servers, *getattr(stage.servers, "sentinels", ())):
        with (folder / f"{type(server).__name__}-{server.port}.log").open("w") as file:
            print(server.log(), file=file)
            # A server may be down, or may refuse the keys because it is a sentinel or does not own them.
            with suppress(redis.RedisError, UnicodeDecodeError):
                for key in sorted(server.call("KEYS", "guild:*")):
                    if kind_of(key) in _TELLING:
                        command, *arguments = _READS[server.call("TYPE", key)]
                        print(key, server.call(command, key, *arguments), file=file)
