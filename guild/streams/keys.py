"""Every Redis key of a guild, with its type and lifetime. Part of the storage format.

All keys of a shard start with `guild:{<tag>}:`, so they share one Cluster slot and no guild's prefix is
another's. The first shard's tag is the guild's id. A user appears in a key's name only as a digest.
"""

from binascii import crc_hqx
from functools import cache
from itertools import count

from guild.core.shards import key_digest as _digest

_SLOTS = 16384


def slot_of(tag: str) -> int:
    return crc_hqx(tag.encode(), 0) % _SLOTS


@cache
def _tag(guild_id: str, shard: int, shards: int) -> str:
    """The shards' slots are evenly spaced, so nodes with equal ranges of slots get equal shares."""
    if not shard:
        return guild_id
    slot = (slot_of(guild_id) + shard * _SLOTS // shards) % _SLOTS
    return next(tag for salt in count() if slot_of(tag := f"{guild_id}#{shard}.{salt}") == slot)


class Keys:
    def __init__(self, guild_id: str, shard: int = 0, shards: int = 1) -> None:
        self.guild_id, self.shard, self.shards = guild_id, shard, shards
        self.prefix = prefix = f"guild:{{{_tag(guild_id, shard, shards)}}}:"

        self.meta = prefix + "meta"
        """Hash, for ever: format, generation, directory version, settings, counters and a backup's pause."""
        self.directory = prefix + "directory"
        """Hash of agent id to `AgentInfo`, until the agent is removed."""
        self.heartbeats = prefix + "heartbeats"
        """Sorted set of worker ids by expiry, while they live."""
        self.workers = prefix + "workers"
        """Hash of worker id to `WorkerInfo`, while they live."""
        self.leases = prefix + "leases"
        """Hash of `agent:partition` to `epoch [worker tenure]`, for ever, so that epochs only rise."""
        self.timers = prefix + "timers"
        """Sorted set of timer ids by due time, until they fire or are claimed."""
        self.timer_data = prefix + "timer-data"
        """Hash of timer id to what it does, for as long as the timer."""
        self.schedule = prefix + "schedule"
        """Hash of `tick:agent.method` while one is unhandled, and `start:agent.method` to the last start.

        For a `@cron` method, `cron:agent.method` has its schedules and `due:agent.method` its next time.
        """
        self.waiting = prefix + "waiting"
        """Hash of journal id to what its handler waits for, while it does."""
        self.waiting_at = prefix + "waiting-at"
        """Hash of instance address to journal id, from its handler's first wait until that handler ends."""
        self.cancelled = prefix + "cancelled"
        """Sorted set of conversation ids by the expiry of their cancel (`cancel_ttl`)."""
        self.dead = prefix + "dead"
        """Stream of dead letters, each kept for `dead_letter_ttl`."""
        self.handled = prefix + "handled"
        """Stream with one entry per commit, capped at `handled_log_length` messages."""
        self.counts = prefix + "counts"
        """Hash of `agent:outcome` to a count, for ever."""
        self.topics = prefix + "topics"
        """Sorted set of the topics that have a log, by its expiry."""
        self.signals = prefix + "signals"
        """Capped stream that tells workers what to look at again."""
        self.news = prefix + "news"
        """Capped stream that tells clients which logs have grown."""
        self.arrivals = prefix + "arrivals"
        """Capped stream that tells workers which inboxes have grown. Only a guild with many has it."""
        self.outboxes = prefix + "outboxes"
        """Hash of shard number to the bytes in its outbox, while there are any, and counters, for ever."""
        self.marks = prefix + "marks"
        """Hash of shard number to the last entry from its outbox that was applied here, for ever."""
        self.absent = prefix + "absent"
        """Never exists. Every script that writes names it last, so that a Cluster refuses the script up front
        while the slot moves. Otherwise one that empties a key and then uses it again would fail halfway."""

    def inbox(self, agent: str, partition: int) -> str:
        """Stream of exactly the unfinished messages. Never trimmed."""
        return f"{self.prefix}inbox:{agent}:{partition}"

    def outbox(self, target: int) -> str:
        """Stream of what is to be written to another shard, until that one has applied it."""
        return f"{self.prefix}outbox:{target}"

    def state(self, agent: str, partition: int) -> str:
        """Hash of instance key to state, for ever."""
        return f"{self.prefix}state:{agent}:{partition}"

    def state_map(self, agent: str, key: str, name: str) -> str:
        """Hash with one `StateMap` of an instance, for as long as the instance."""
        return f"{self.prefix}map:{agent}:{name}:{_digest(key)}"

    def early(self, agent: str, key: str) -> str:
        """Hash of inbox entry id to a message that came before its `wait_for`, until one takes it."""
        return f"{self.prefix}early:{agent}:{_digest(key)}"

    def permits(self, limit: str) -> str:
        """Sorted set of a limit's permits, by when they stop counting. It expires after the last."""
        return f"{self.prefix}permits:{limit}"

    def line(self, limit: str) -> str:
        """Sorted set with each worker's first step that waits at a limit, by when it came."""
        return f"{self.prefix}line:{limit}"

    def progress(self, agent: str, partition: int) -> str:
        """Hash of inbox entry id to its attempts, crashes and journal, until the message is finished."""
        return f"{self.prefix}progress:{agent}:{partition}"

    def journal(self, journal_id: str) -> str:
        """Hash of one handler's checkpoints, until its message is finished."""
        return f"{self.prefix}journal:{journal_id}"

    def delayed(self, conversation_id: str) -> str:
        """Set of the timers of a conversation's delayed sends, until they fire or it is cancelled."""
        return f"{self.prefix}delayed:{conversation_id}"

    def session(self, session_id: str) -> str:
        """Hash with a dialogue session's record, until it has been idle for its idle time."""
        return f"{self.prefix}session:{session_id}"

    def moves(self, session_id: str) -> str:
        """List of a session's last `dialogue_history` moves, for as long as the session."""
        return f"{self.prefix}moves:{session_id}"

    def topic_log(self, topic: str) -> str:
        """Stream capped at `topic_log_length`, expiring `topic_log_ttl` after its last event."""
        return f"{self.prefix}topic:{topic}"

    def events(self, user: str) -> str:
        """Stream capped at `user_events_length`, expiring `user_events_ttl` after its last event."""
        return f"{self.prefix}events:{_digest(user)}"

    def pieces(self, user: str) -> str:
        """Capped stream of streamed pieces, expiring `piece_ttl` after its last one."""
        return f"{self.prefix}pieces:{_digest(user)}"

    def questions(self, user: str) -> str:
        """Hash of question id to question, while it is open."""
        return f"{self.prefix}questions:{_digest(user)}"

    def transcript(self, thread_key: str) -> str:
        """Hash with a thread's bounded transcript, expiring `transcript_ttl` after its last entry."""
        return f"{self.prefix}transcript:{_digest(thread_key)}"

    def threads(self, user: str) -> str:
        """Hash of thread id to when it was last used (µs), until the thread is deleted."""
        return f"{self.prefix}threads:{_digest(user)}"

    def titles(self, user: str) -> str:
        """Hash of thread id to title, expiring `transcript_ttl` after the last use of any thread."""
        return f"{self.prefix}titles:{_digest(user)}"

    def outcomes(self, client: str) -> str:
        """Stream of a client's answers (request id, type, body), trimmed as it reads. Expires in minutes."""
        return f"{self.prefix}outcomes:{client}"

    def kept(self, request_id: str) -> str:
        """Stream with the answer to an ask that had an idempotency key, for `idempotency_ttl`."""
        return f"{self.prefix}kept:{request_id}"

    def kept_for(self, user: str) -> str:
        """Sorted set of a user's `kept` keys by expiry, so that they can be forgotten with the user."""
        return f"{self.prefix}kept-for:{_digest(user)}"

    def once(self, message_id: str) -> str:
        """String that marks an idempotency key as used, for `idempotency_ttl`."""
        return f"{self.prefix}once:{message_id}"

    def writer(self, writer_id: str) -> str:
        """String with a writer's last batch number and its reply. Expires, unless deleted at close."""
        return f"{self.prefix}writer:{writer_id}"

    def wakeup(self, reader_id: str) -> str:
        """Stream of one entry that ends a blocking read early. Expires within seconds."""
        return f"{self.prefix}nudge:{reader_id}"

    def agent_of_inbox(self, key: str) -> str | None:
        kind, _, rest = self.name_of(key).partition(":")
        return rest.partition(":")[0] if kind == "inbox" else None

    def name_of(self, key: str) -> str:
        """A key without the guild's prefix, as `news` names it."""
        return key[len(self.prefix) :]
