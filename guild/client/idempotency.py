"""Gives a client's message its id, and recognises a repeat by its idempotency key.

Each use of a key is a message with a fresh id. Redis records that id and a digest of the content under
`once:<key id>` for `idempotency_ttl`, and a repeat takes its receipt from there. The kept answer goes by the
key's id, where every release looks for it.
"""

import re
from dataclasses import dataclass
from hashlib import blake2b

from guild.core.durations import milliseconds
from guild.core.envelope import Reply
from guild.core.errors import InvalidValue
from guild.core.ids import derive_id
from guild.core.log import get_logger
from guild.outbound.batch import Batch, Effect

# The key that `SendUncertain` gives for a send that had none: it names the batch and the seed of the id.
_RESEND = re.compile(r"resend:([0-9a-f]{16}):([0-9]{1,12}):([0-9a-f]{24,40})")
_MAY_EXPIRE = "expires"


class KeyReused(InvalidValue):
    """An idempotency key came again with other content."""


@dataclass(slots=True)
class MessageIdentity:
    """A new message's id, and its idempotency key if it has one."""

    message_id: str
    """Once the message has turned out to be a repeat, this is the id of the first."""
    seed: str
    key: str | None = None
    key_id: str = ""
    digest: str = ""
    strict: bool = False
    """Whether a repeat with other content raises `KeyReused`, and does not only log a warning."""
    may_expire: bool = False
    """Whether a worker drops the message, and frees its key, if it cannot start in time."""
    home: str = ""
    """The shard that it is written to, in a guild that has several."""
    _doubted: str = ""
    """The id of an earlier use that may have expired in that way."""

    def reply(self) -> Reply:
        """The start of a reply address. With a key, the answer is kept for repeats."""
        reply: Reply = {"id": self.message_id}
        if self.key is not None:
            reply = {"id": self.key_id, "kept": True, "use": self.message_id}
        if self.home:
            reply["home"] = self.home
        return reply

    def resend_key(self, writer_id: str, batch_number: int) -> str:
        """The key under which the message is safe to send again, if that batch's fate is unknown."""
        return self.key or f"resend:{writer_id}:{batch_number}:{self.seed}"

    def write_once(self, batch: Batch, effect: Effect, writer_ttl_ms: int) -> int:
        """Add the effect unless the key is in use. Returns the guard that fails for a repeat."""
        keys, ttl_ms = batch.keys, milliseconds(batch.settings.idempotency_ttl)
        use = f"{self.message_id}:{self.digest}:"
        if resend := _RESEND.fullmatch(self.key or ""):
            with (
                batch.if_first(self.key_id, ttl_ms, use),
                batch.if_unsent(resend[1], int(resend[2]), writer_ttl_ms) as guard,
            ):
                effect(batch)
            return guard
        # Workers of the first release free a key by deleting `once:<message id>`. So a request that may
        # expire has that record too, and its key counts as free once the record is gone.
        if self._doubted:
            with batch.if_missing(keys.once(self._doubted)), batch.if_latest(self.key_id, self._doubted):
                batch.delete(keys.once(self.key_id))
        with batch.if_first(self.key_id, ttl_ms, use + _MAY_EXPIRE if self.may_expire else use) as guard:
            batch.delete(keys.kept(self.key_id))
            if self.may_expire:
                with batch.if_first(self.message_id, ttl_ms, use):
                    effect(batch)
            else:
                effect(batch)
        return guard

    def accept_repeat(self, use: str) -> bool:
        """Take the id of the key's recorded use, or return False if the write must be tried once more."""
        if use == "1":  # The first release recorded no more, and derived the message's id from the key.
            self.message_id = self.key_id
            return True
        message_id, digest, note = use.split(":")[:3]
        if note == _MAY_EXPIRE and not self._doubted:
            self._doubted = message_id
            return False
        self.message_id = message_id
        if digest != self.digest:
            if self.strict:
                raise KeyReused(
                    "This idempotency key was used for another message, so nothing was sent. "
                    "Give each message a key of its own."
                )
            get_logger().warning(
                "An idempotency key came again with other content, which was not sent", first=message_id
            )
        return True


def key_within(namespace: str, key: str) -> str:
    """The key that stands for one caller's `key`, so that callers cannot meet each other's.

    One that `SendUncertain` gave is unique already, and works only as it is.
    """
    return key if _RESEND.fullmatch(key) else derive_id(f"{namespace!r}\n{key}")


def identify(destination: object, seed: str, key: str | None, name: str, body: bytes) -> MessageIdentity:
    """Make a message's identity from a seed that is never used twice.

    Ids depend on the destination too, so one user's idempotency key can never name another's message.
    """
    if key is None:
        return MessageIdentity(derive_id(f"{destination}\n{seed}"), seed)
    resend = _RESEND.fullmatch(key)
    key_id = derive_id(f"{destination}\n{resend[3] if resend else key}")
    # Redis never sees the key itself, so the digest cannot be used to guess at the content.
    digest = blake2b(f"{key}\n{name}\n".encode() + body, digest_size=12).hexdigest()
    message_id = key_id if resend else derive_id(f"{destination}\n{seed}")
    return MessageIdentity(message_id, seed, key, key_id, digest)
