"""The ways in which a server that answers can refuse, each with its cause and its remedy."""

import re

from guild.core.errors import BrokerError, GuildError, Unavailable
from guild.streams.wire import ReplyError


class Rejection(ConnectionError):
    """Something answered and refused. Its text goes on from "Redis at <address>", and ends with a remedy.

    A worker waits any rejection out. A client's call raises `error`, at once if the rejection is `lasting`.
    """

    def __init__(self, text: str, *, lasting: bool = False, error: type[GuildError] = Unavailable) -> None:
        super().__init__(text)
        self.lasting = lasting
        self.error = error


# These concern the server and not one command, and they come before a script's first write.
_OF_THE_SERVER = {
    "ERR max number of clients": "has too many clients. Raise its maxclients, or close other clients.",
    "DENIED": "is in protected mode, and serves only its own machine. Give it a password, with requirepass "
    "or an ACL user, and put that in the URL.",
    "LOADING": "is still loading its data. Try again when it has finished.",
    "BUSY ": "is busy with a script that has run too long. Wait for its end, or stop it with SCRIPT KILL.",
    "MISCONF": "refuses writes, because it cannot save to its disk (MISCONF). Free some space, and read "
    "its log.",
    "NOREPLICAS": "refuses writes, because too few replicas follow it (NOREPLICAS). Bring them back, or "
    "lower min-replicas-to-write.",
    "READONLY|MASTERDOWN|UNBLOCKED|REDIRECT": "is a read-only replica. Use the primary's address, or a "
    "redis+sentinel:// URL, which follows a failover.",
    "CLUSTERDOWN": "says that the Cluster is down. Bring back the nodes that CLUSTER NODES shows as failed.",
    "MOVED": "has handed the guild's slot to another node. Try again when the nodes agree on its owner.",
    "NOAUTH": "wants a new login. Check the URL, as in redis://user:password@host.",
}
_REMEDIES = {
    "WRONGTYPE": "Something else has overwritten one of the guild's keys. Delete or rename that key.",
    r"(unknown command|permissions to run the) .wait\b": "Allow WAIT, or set settings.wait_replicas to 0.",
    r"unknown command .eval": "Guild needs Lua scripts. Turn EVAL and EVALSHA on, or use another server.",
    r"unknown command .sentinel": "It is no sentinel. List the sentinels in the URL, or use redis://.",
    r"cluster support disabled": "It is no Cluster. Use a redis:// URL.",
    r"DB index|SELECT is not allowed": "Name a database that it has, such as 0.",
    r"unknown command": "Turn that command on, or use a server that has it.",
    r"^NOPERM|ACL failure|user executing the script": "Grant the user that right with ACL SETUSER.",
}


def rejection_in(reply: object) -> Rejection | None:
    """The rejection that a reply stands for, if the server would refuse other commands as well."""
    if isinstance(reply, ReplyError):
        for start, text in _OF_THE_SERVER.items():
            if re.match(start, str(reply)):
                return Rejection(text, lasting=start == "DENIED")
    return None


def explain(error: ReplyError) -> str:
    """Redis's reason for refusing one command, followed by the remedy if there is a known one."""
    reason = str(error).partition(", with args beginning")[0]  # The arguments may be a user's data.
    if found := re.search(r"WRONGTYPE (guild:\S+) (\S+) (\w+)", reason):
        return wrong_type(*found.groups())
    remedies = (remedy for words, remedy in _REMEDIES.items() if re.search(words, reason, re.IGNORECASE))
    return f"{reason.rstrip('.')}. {remedy}" if (remedy := next(remedies, None)) else reason


def wrong_type(key: str, found: str, right: str) -> str:
    return (
        f"The key {key} is a {found}, and Guild keeps a {right} there, so nothing was written. "
        "Something else has overwritten it. Delete or rename that key."
    )


def refused_login(error: ReplyError, remedy: str, *, lasting: bool) -> Rejection:
    # Redis quotes an unknown command's arguments, which here would be the password.
    reason = "it has no AUTH command" if "unknown command" in str(error) else str(error).rstrip(".")
    return Rejection(f"refused the login: {reason}. {remedy}", lasting=lasting, error=BrokerError)
