"""Every name that can be imported from `guild`."""

from guild.api.blocking import BlockingGuild
from guild.api.guild import Guild
from guild.builtin.a2a.agent import A2AAgent
from guild.builtin.a2a.props import A2AAgentProps
from guild.builtin.llm import LLMAgent
from guild.builtin.llm.completion import Usage
from guild.builtin.llm.functions import tool
from guild.builtin.llm.props import LLMAgentProps
from guild.builtin.llm_server import ModelError
from guild.builtin.remote import RemoteAgent, RemoteAgentProps
from guild.builtin.user_proxy import UserProxyAgent
from guild.client.dead_letters import DeadLetter
from guild.client.requests import AnswerStream
from guild.client.topics import TopicEvent
from guild.client.users import Thread, User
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
from guild.core.sessions import Move, Session
from guild.core.settings import Settings
from guild.core.users import (
    AlertLevel,
    Changed,
    ChatRequest,
    ContentPart,
    FilePart,
    HistoryEntry,
    ImagePart,
    Question,
    SystemAlert,
    TextFormat,
    TextPart,
    ThreadInfo,
    ToolUse,
    Transcript,
    TranscriptEntry,
    UserChatRequest,
    UserChatResponse,
    UserEvent,
    UserMessage,
    UserProxyAgentProps,
)
from guild.core.workflows.requests import Request
from guild.core.workflows.resources import resource
from guild.core.workflows.retry import Retry
from guild.core.workflows.state_map import StateMap
from guild.handling.context import current_context
from guild.spec.builders import AgentBuilder, GuildBuilder
from guild.spec.gateway import GatewaySpec, WebhookSpec
from guild.spec.models import AgentSpec, GuildSpec, Route
from guild.spec.problems import SpecError

__all__ = [
    "A2AAgent",
    "A2AAgentProps",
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
    "Changed",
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
    "GatewaySpec",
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
    "ModelError",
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
    "RemoteAgent",
    "RemoteAgentProps",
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
    "Thread",
    "ThreadInfo",
    "ToolUse",
    "TopicEvent",
    "TopicId",
    "Transcript",
    "TranscriptEntry",
    "Unavailable",
    "UnknownAgent",
    "Usage",
    "User",
    "UserChatRequest",
    "UserChatResponse",
    "UserEvent",
    "UserMessage",
    "UserProxyAgent",
    "UserProxyAgentProps",
    "WebhookSpec",
    "WorkerInfo",
    "chit_chat",
    "cron",
    "current_context",
    "event",
    "every",
    "message_handler",
    "message_type",
    "negotiation",
    "on_guild_start",
    "query",
    "resource",
    "rpc",
    "tool",
]
