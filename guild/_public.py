"""Every name that can be imported from `guild`."""

from guild.api.blocking import BlockingGuild
from guild.api.guild import Guild
from guild.builtin.llm import LLMAgent
from guild.builtin.llm_props import LLMAgentProps
from guild.builtin.user_proxy import UserProxyAgent
from guild.client.dead_letters import DeadLetter
from guild.client.requests import AnswerStream
from guild.client.topics import TopicEvent
from guild.client.users import User
from guild.core.agent import Agent, AgentMetadata, BaseAgent, BaseAgentProps, RoutedAgent
from guild.core.context import Context
from guild.core.dialogues import BoundDialogue, Dialogue, DialogueExpired, Edge, Node
from guild.core.dialogues.patterns import chit_chat, negotiation
from guild.core.directory import AgentInfo, Directory, Subscription, WorkerInfo
from guild.core.durations import Seconds
from guild.core.errors import (
    AskTimeout,
    BrokerError,
    Busy,
    Cancelled,
    CursorExpired,
    Deadlock,
    DefinitionError,
    DialogueClosed,
    DialogueError,
    GuildError,
    HandlerTimeout,
    InvalidMessage,
    InvalidValue,
    LimitExceeded,
    LossyValueWarning,
    NoRoute,
    NoSpeakers,
    NotFound,
    Overloaded,
    ProtocolError,
    QuestionClosed,
    Refused,
    RemoteError,
    ReplayMismatch,
    SendUncertain,
    StaleMove,
    StateError,
    StepTimeout,
    Superseded,
    Unavailable,
    UnknownAgent,
)
from guild.core.handlers import cron, event, every, message_handler, on_guild_start, query, rpc
from guild.core.ids import AgentId, TopicId
from guild.core.messages import RawMessage, message_type
from guild.core.outcomes import Chunk, Deferred, Failure, Forwarded, Gathered, Receipt, Reset
from guild.core.protocols import Protocol
from guild.core.requests import Request
from guild.core.resources import resource
from guild.core.sessions import Move, Session
from guild.core.settings import Settings
from guild.core.users import (
    AlertLevel,
    ChatRequest,
    ContentPart,
    FilePart,
    HistoryEntry,
    ImagePart,
    Question,
    SystemAlert,
    TextFormat,
    TextPart,
    UserChatRequest,
    UserChatResponse,
    UserEvent,
    UserMessage,
    UserProxyAgentProps,
)
from guild.core.workflows.retry import Retry
from guild.core.workflows.state_map import StateMap
from guild.spec.builders import AgentBuilder, GuildBuilder
from guild.spec.models import AgentSpec, GuildSpec, Route
from guild.spec.problems import SpecError

__all__ = [
    "Agent",
    "AgentBuilder",
    "AgentId",
    "AgentInfo",
    "AgentMetadata",
    "AgentSpec",
    "AlertLevel",
    "AnswerStream",
    "AskTimeout",
    "BaseAgent",
    "BaseAgentProps",
    "BlockingGuild",
    "BoundDialogue",
    "BrokerError",
    "Busy",
    "Cancelled",
    "ChatRequest",
    "Chunk",
    "ContentPart",
    "Context",
    "CursorExpired",
    "DeadLetter",
    "Deadlock",
    "Deferred",
    "DefinitionError",
    "Dialogue",
    "DialogueClosed",
    "DialogueError",
    "DialogueExpired",
    "Directory",
    "Edge",
    "Failure",
    "FilePart",
    "Forwarded",
    "Gathered",
    "Guild",
    "GuildBuilder",
    "GuildError",
    "GuildSpec",
    "HandlerTimeout",
    "HistoryEntry",
    "ImagePart",
    "InvalidMessage",
    "InvalidValue",
    "LLMAgent",
    "LLMAgentProps",
    "LimitExceeded",
    "LossyValueWarning",
    "Move",
    "NoRoute",
    "NoSpeakers",
    "Node",
    "NotFound",
    "Overloaded",
    "Protocol",
    "ProtocolError",
    "Question",
    "QuestionClosed",
    "RawMessage",
    "Receipt",
    "Refused",
    "RemoteError",
    "ReplayMismatch",
    "Request",
    "Reset",
    "Retry",
    "Route",
    "RoutedAgent",
    "Seconds",
    "SendUncertain",
    "Session",
    "Settings",
    "SpecError",
    "StaleMove",
    "StateError",
    "StateMap",
    "StepTimeout",
    "Subscription",
    "Superseded",
    "SystemAlert",
    "TextFormat",
    "TextPart",
    "TopicEvent",
    "TopicId",
    "Unavailable",
    "UnknownAgent",
    "User",
    "UserChatRequest",
    "UserChatResponse",
    "UserEvent",
    "UserMessage",
    "UserProxyAgent",
    "UserProxyAgentProps",
    "WorkerInfo",
    "chit_chat",
    "cron",
    "event",
    "every",
    "message_handler",
    "message_type",
    "negotiation",
    "on_guild_start",
    "query",
    "resource",
    "rpc",
]
