"""Today's public names, so that none is added by accident. `test_surface.py` guards the released ones."""

import subprocess
import sys
from importlib import import_module

import pytest

import guild

EXPORTS = {
    "guild": """
    A2AAgent A2AAgentProps Agent AgentBuilder AgentId AgentInfo AgentMetadata AgentSpec AlertLevel
    AnswerStream AskTimeout BaseAgent BaseAgentProps BlockingGuild BoundDialogue BrokerError Busy Cancelled
    Changed ChatRequest Chunk ContentPart Context CursorExpired DeadLetter Deadlock Deferred DefinitionError
    Dialogue DialogueClosed DialogueError DialogueExpired Directory Edge Failure FilePart Forwarded
    GatewaySpec Gathered Guild GuildBuilder GuildError GuildSpec HandlerTimeout HistoryEntry ImagePart
    InvalidMessage InvalidValue LLMAgent LLMAgentProps LimitExceeded LossyValueWarning ModelError Move NoRoute
    NoSpeakers Node NotFound Overloaded Protocol ProtocolError Question QuestionClosed RawMessage Receipt
    Refused RemoteAgent RemoteAgentProps RemoteError ReplayMismatch Request Reset Retry Route RoutedAgent
    Seconds SendUncertain Session Settings SpecError StaleMove StateError StateMap StepTimeout Subscription
    Superseded SystemAlert TextFormat TextPart Thread ThreadInfo ToolUse TopicEvent TopicId Transcript
    TranscriptEntry Unavailable UnknownAgent Usage User UserChatRequest UserChatResponse UserEvent UserMessage
    UserProxyAgent UserProxyAgentProps WebhookSpec WorkerInfo chit_chat cron current_context event every
    message_handler message_type negotiation on_guild_start query resource rpc tool
""",
    "guild.gateway": """
    Identity Limits create_app mint_token require_operator
""",
    "guild.testing": """
    CheckFailed GuildUnderTest
""",
}

MEMBERS = {
    "Guild": """
    ask ask_stream broadcast cancel connect dead_letters delete directory discard_dead gather id instances
    listen name publish register register_instance remove retry_dead run send set_state settings state
    subscribe unsubscribe user wait_idle
""",
    "User": """
    answer ask cancel clear events forget history questions send thread threads transcript turns
""",
    "Thread": """
    ask cancel clear delete history rename send transcript turns
""",
    "Context": """
    agree ask ask_anyone ask_user attempt audience broadcast cancel compensate conversation_id deadline defer
    delete_self dialogue directory emit flush forward gather idempotency_key in_reply_to logger message_id now
    patched publish reply resume_dialogue route send sender settings show sleep sleep_until start_dialogue
    start_dialogues step stream tell_user thread_id topic user_id uuid wait_for
""",
    "BaseAgent": """
    close load_state on_message on_start protocols save_state scope
""",
    "Directory": """
    user_facing
""",
    "AgentBuilder": """
    add_topic build_spec for_command set_concurrency set_description set_id set_name set_partitions
    set_properties set_scope set_state_ttl set_user_facing
""",
    "GuildBuilder": """
    add_agent_spec add_import_path add_limit add_resource add_route add_webhook build_spec from_file
    set_description set_env_file set_gateway set_id set_name set_revision set_settings set_shards
""",
}


@pytest.mark.parametrize("package", EXPORTS)
def test_the_exported_names(package):
    module = import_module(package)
    assert sorted(module.__all__) == EXPORTS[package].split()
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("cls", MEMBERS)
def test_the_members_of_the_main_classes(cls):
    assert [name for name in dir(getattr(guild, cls)) if not name.startswith("_")] == MEMBERS[cls].split()


def test_every_error_is_a_guild_error():
    exported = [getattr(guild, name) for name in guild.__all__]
    errors = [each for each in exported if isinstance(each, type) and issubclass(each, BaseException)]
    assert guild.Refused in errors
    assert all(issubclass(error, guild.GuildError | Warning) for error in errors)


def test_using_the_library_loads_nothing_that_is_optional():
    code = "import sys; from guild import *; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    optional = {
        "cronsim",
        "typer",
        "rich",
        "fakeredis",
        "fastapi",
        "uvicorn",
        "jwt",
        "openai",
        "opentelemetry",
        "prometheus_client",
    }
    assert "guild.api.guild" in loaded
    assert optional.isdisjoint(loaded)
