"""The `gateway` section of a guild file: the doors that it opens.

Workers declare it to Redis, for gateways that know only the guild's id. So it holds no secret, only the
names of variables.
"""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from guild.core.errors import InvalidValue
from guild.core.ids import AgentId
from guild.spec.base import OneOrMany, Recipient, Spec, WireName, valid_name
from guild.spec.expressions import Expression

Verification = Literal["standard", "stripe", "github"]


def split_tool(text: str) -> tuple[AgentId, str]:
    """The instance and the handler's name in an entry of `mcp_tools`."""
    target, _, handler = text.rpartition(".")
    if not target or not handler.isidentifier():
        raise InvalidValue(f"{text!r} is not a tool. Write agent.handler, as in orders.find_order.")
    return AgentId.from_str(target), handler


def _tool(text: str) -> str:
    split_tool(text)
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise InvalidValue(
            "Give the name of a variable in capitals, as in HOOK_SECRET, not the secret itself."
        )
    return name


def _jsonata(text: str) -> str:
    Expression(text, "", "")
    return text


VariableName = Annotated[str, AfterValidator(_variable)]
_Jsonata = Annotated[str, AfterValidator(_jsonata)]


class WebhookSpec(Spec):
    """Turns a provider's signed deliveries into messages."""

    to: Recipient
    """The recipient, as agent or agent/key."""
    type: WireName
    """The message's name on the wire."""
    verify: Verification
    """How deliveries are signed: `standard` (Standard Webhooks), `stripe` or `github`."""
    secret_env: VariableName
    """The gateway's environment variable that holds the signing secret."""
    key: _Jsonata | None = None
    """JSONata over the body, for the instance's key. The default is the key in `to`."""
    id: _Jsonata | None = None
    """JSONata over the body, for the id by which a repeat is known. The default depends on `verify`."""
    payload: _Jsonata | None = None
    """JSONata over the body, for the message's fields. The default is the whole body."""
    when: _Jsonata | None = None
    """JSONata over the body. A delivery for which it is false is acknowledged, and sends nothing."""


class GatewaySpec(Spec):
    """The doors of a guild's gateways. Each is shut unless it is named here."""

    mcp_tools: Annotated[tuple[Annotated[str, AfterValidator(_tool)], ...], OneOrMany] = ()
    """The `@rpc` handlers that /mcp serves as tools, as agent.handler or agent/key.handler."""
    a2a: bool = False
    """Whether to serve A2A at /a2a/, with a card at /.well-known/agent-card.json."""
    ag_ui: bool = False
    """Whether to serve AG-UI at /agui."""
    webhooks: dict[Annotated[str, valid_name("webhook name")], WebhookSpec] = Field(default_factory=dict)
    """What /hooks/<name> accepts, by name."""
