"""The commands that Guild's Redis user needs. `broker/acl.conf` grants them.

Redis checks a script's commands one by one, and does not roll back. A user that lacks one could
leave half a commit, so the rights are checked before the first write.
"""

import re

from guild.core.errors import BrokerError
from guild.streams.broker import Broker

# Redis judges only a well-formed call, so each has arguments. `key` stands for a key of the guild.
_CALLS = (
    "ping", "time", "eval script 0", "evalsha digest 0",
    "del key", "exists key", "pexpire key 1", "type key", "unlink key",
    "get key", "set key value",
    "hdel key field", "hget key field", "hgetall key", "hincrby key field 1", "hlen key", "hmget key field",
    "hscan key 0", "hset key field value", "hsetnx key field value", "hvals key",
    "lrange key 0 1", "ltrim key 0 1", "rpush key value",
    "sadd key member", "smembers key", "srem key member",
    "xadd key * field value", "xdel key 1", "xlen key", "xrange key - +", "xread STREAMS key 0",
    "xrevrange key + -", "xtrim key MAXLEN 1",
    "zadd key 1 member", "zcard key", "zcount key 0 1", "zrange key 0 1", "zrangebyscore key 0 1",
    "zrank key member", "zrem key member", "zremrangebyscore key 0 1", "zscan key 0", "zscore key member",
)  # fmt: skip

NEEDED = tuple(call.partition(" ")[0] for call in _CALLS)

_REFUSAL = re.compile(r"no permissions to (?:run the '([\w|]+)'|access)", re.IGNORECASE)


async def missing_rights(broker: Broker) -> list[str]:
    """What the user lacks, as ACL rules such as `+xadd`. Empty if the server has no way to say."""
    try:
        refused = await broker.call(*broker.script("rights", (broker.keys.meta,), _CALLS))
    except BrokerError as error:
        if refusal := _REFUSAL.search(str(error)):
            return [f"+{refusal[1]}" if refusal[1] else f"~{broker.keys.prefix}*"]
        raise
    return [f"+{command.decode()}" for command in refused]
