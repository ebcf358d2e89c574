"""Every limit and timing of a guild. A guild file lists them flat, under `settings`."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from guild.core.durations import Seconds

KIB = 1024
MIB = 1024 * KIB
DAY = 86400.0


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class _Workers(_Group):
    lease: Seconds = 5.0
    """How long a silent worker keeps its partitions."""
    grace: Seconds = 10.0
    """How long a stopping worker lets running handlers finish."""
    blocked_loop_limit: Seconds = 120.0
    """How long a handler may block the event loop before the worker gives up its leases."""
    child_timeout: Seconds = 30.0
    """How long an agent's child process may take to start, or leave the worker without an answer."""
    partitions: int = Field(8, ge=1, le=1024)
    """Partitions of an agent that names no number: the most workers that can share it."""
    concurrency: int = Field(100, ge=1)
    """Running handlers per worker, for an agent that names no number."""
    instance_idle: Seconds = 300.0
    """How long an idle instance stays loaded."""
    max_instances: int = Field(10_000, ge=1)
    """Idle instances that a worker keeps loaded, per agent."""
    max_waiting: int = Field(2_000_000, ge=1)
    """Waiting handlers per agent and worker, beyond which it reads only as far as a timeout needs."""
    max_loaded_waiting: int = Field(10_000, ge=0)
    """Waiting handlers that a worker keeps in memory. Beyond it, those that have waited longest leave."""
    read_ahead: int = Field(8192, ge=2)
    """Queued messages that a worker holds in memory, per agent."""
    read_ahead_bytes: int = Field(32 * MIB, ge=KIB)
    """The same, in bytes."""


class _Failures(_Group):
    attempts: int = Field(3, ge=1)
    """Runs of a failing one-way message before it becomes a dead letter."""
    retry_delay: Seconds = 0.2
    """The pause before the first retry. It doubles each time."""
    retry_max_delay: Seconds = 30.0
    """The longest pause between retries."""
    handler_timeout: Seconds = 900.0
    """Running time of a handler that names no `timeout=`."""
    max_crashes: int = Field(2, ge=1)
    """Deaths of a process that was running one message alone, before that one becomes a dead letter."""
    redis_timeout: Seconds = 5.0
    """How long Redis may stay silent before a connection is given up."""
    send_timeout: Seconds = 10.0
    """How long a client's call keeps trying while Redis is away."""
    wait_replicas: int = Field(0, ge=0)
    """Replicas that must have a send from outside before it returns."""


class _Limits(_Group):
    max_message_bytes: int = Field(4 * MIB, ge=1)
    """Size of one message, answer or step result, as JSON."""
    max_state_bytes: int = Field(4 * MIB, ge=1)
    """Size of one instance's state, as JSON."""
    max_nesting: int = Field(100, ge=1, le=190)
    """Depth of lists and objects in a message or state."""
    lossy_values: Literal["warn", "refuse"] = "warn"
    """What to do with a value that would not read back the same: `warn` or `refuse`."""
    max_key_length: int = Field(512, ge=8)
    """Characters in an instance key, topic, user id or idempotency key."""
    max_backlog: int = Field(1_000_000, ge=1)
    """Unfinished and delayed messages of one agent, beyond which sends from outside are refused."""
    max_outbox_bytes: int = Field(64 * MIB, ge=KIB)
    """What one shard holds for another that lags, beyond which those who send there wait or are refused."""
    max_sends: int = Field(10_000, ge=1)
    """Sends, waits and steps in the handling of one message."""
    max_signals: int = Field(100, ge=1)
    """Signals that an instance keeps for a later wait_for. One more becomes a dead letter."""
    max_threads: int = Field(1000, ge=0)
    """Threads of one user, besides the main one."""
    max_hops: int = Field(1000, ge=1)
    """Length of a chain of messages that cause each other with no delay between them."""
    message_budget: int = Field(50_000, ge=1)
    """Messages that one worker handles for one conversation with no delay between them."""
    max_file_bytes: int = Field(MIB, ge=KIB)
    """Size of the guild file, with includes and aliases expanded."""
    expression_timeout: Seconds = 0.1
    """Running time of a route's `when` on one message."""


class _Retention(_Group):
    dead_letter_ttl: Seconds = 14 * DAY
    """How long a dead letter is kept."""
    idempotency_ttl: Seconds = DAY
    """How long an idempotency key, and the answer to an ask that had one, is remembered."""
    cancel_ttl: Seconds = 7 * DAY
    """How long a cancel is remembered."""
    topic_log_length: int = Field(10_000, ge=1)
    """Events kept per topic, for `listen`."""
    topic_log_ttl: Seconds = 7 * DAY
    """How long the log of a silent topic is kept."""
    handled_log_length: int = Field(50_000, ge=1)
    """Handled messages remembered for `tail` and `trace`."""
    user_events_length: int = Field(1000, ge=1)
    """Events kept per user, for clients that reconnect."""
    user_events_ttl: Seconds = DAY
    """How long a user's events are kept after the last one."""
    transcript_length: int = Field(1000, ge=1)
    """Entries kept in a thread's transcript."""
    transcript_bytes: int = Field(MIB, ge=4 * KIB)
    """The same, in bytes. An entry of over a quarter of this loses its attachments' data, then its end."""
    transcript_ttl: Seconds = 30 * DAY
    """How long a transcript is kept after its last entry."""
    piece_ttl: Seconds = 60.0
    """How long streamed pieces are kept after the last one."""
    dialogue_idle: Seconds = DAY
    """How long a dialogue session lives without a move."""
    dialogue_history: int = Field(100, ge=1)
    """Moves kept per dialogue session."""


class Settings(_Retention, _Limits, _Failures, _Workers):
    """Every limit and timing of a guild."""

    @model_validator(mode="after")
    def _check_relations(self) -> Self:
        if self.lease < 0.1:
            raise ValueError("lease must be at least 100ms, or heartbeats cannot keep it")
        if self.blocked_loop_limit < self.lease:
            raise ValueError("blocked_loop_limit must be at least as long as lease; raise it")
        if self.retry_max_delay < self.retry_delay:
            raise ValueError("retry_max_delay must be at least as long as retry_delay; raise it")
        return self
