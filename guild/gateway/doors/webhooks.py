"""Turns a provider's signed deliveries into messages. One is acknowledged only once Redis has it."""

import os
from functools import lru_cache
from hashlib import sha256
from time import monotonic, time
from typing import Any

from fastapi import APIRouter, Request, Response

from guild.client.idempotency import key_within
from guild.core.errors import InvalidMessage, InvalidValue
from guild.core.ids import AgentId
from guild.core.log import get_logger
from guild.core.messages import RawMessage
from guild.gateway.access import Access
from guild.gateway.caller import ThisGateway
from guild.gateway.doors import payloads, signatures
from guild.gateway.doors.services import Receipt
from guild.gateway.problems import Problem, Rejected
from guild.spec.expressions import Expression
from guild.spec.gateway import GatewaySpec, WebhookSpec

router = APIRouter(tags=["webhooks"])


@router.post(
    "/hooks/{name}",
    status_code=202,
    response_model=Receipt,
    responses={
        204: {"description": "The webhook's `when` is false for this delivery"},
        "4XX": {"model": Problem, "description": "The delivery was turned away"},
        "5XX": {"model": Problem, "description": "Redis is away, or the inbox is full"},
    },
)
async def webhook(name: str, request: Request, gateway: ThisGateway) -> Receipt | Response:
    """Take a delivery for one of the guild file's webhooks. Its signature stands in for a token."""
    if (hook := (await gateway.access.doors()).webhooks.get(name)) is None:
        raise Rejected(404, "not_found", "There is no such webhook. `gateway.webhooks` lists them.")
    if not (key := _key_of(name, hook)):
        detail = "This webhook has no usable secret. The gateway's log says more."
        raise Rejected(503, "unavailable", detail, retry_after=60)
    signatures.verify(hook.verify, key, request.headers, body := await request.body(), time())
    # Only signed deliveries count, so that a stranger cannot use up the provider's share.
    request.app.state.webhook_rates.take(name, monotonic())
    try:
        return await _deliver(name, hook, request, body, gateway.access) or Response(status_code=204)
    except InvalidValue:
        # The reason may quote the delivery, so only the provider is told it.
        get_logger().warning("A signed delivery does not fit its webhook, and got a 4xx", webhook=name)
        raise


async def _deliver(
    name: str, hook: WebhookSpec, request: Request, body: bytes, access: Access
) -> Receipt | None:
    directory, data = await access.reach(), payloads.read_json(body)
    timeout = access.guild.settings.expression_timeout

    def text_of(field: str, expression: str) -> str:
        value = _compiled(name, field, expression).value(data, timeout)
        if value == "" or type(value) not in (str, int):
            raise InvalidMessage(f"The webhook's `{field}` finds no text or whole number in this delivery.")
        return str(value)

    if hook.when and not _compiled(name, "when", hook.when).holds(data, timeout):
        return None
    to = AgentId(hook.to, text_of("key", hook.key)) if hook.key else AgentId.from_str(hook.to)
    payload: Any = _compiled(name, "payload", hook.payload).value(data, timeout) if hook.payload else data
    message = RawMessage(hook.type, payload)
    handlers = payloads.takers(payloads.agent_named(directory, to.type), "send", hook.type)
    await payloads.check_payload(message, handlers, len(body))
    if hook.id or hook.verify == "stripe":
        delivery = text_of("id", hook.id or "id")
    elif hook.verify == "standard":
        delivery = request.headers["webhook-id"]
    else:  # GitHub does not sign its delivery's id, so a replay could change it.
        delivery = sha256(body).hexdigest()
    receipt = await access.guild.send(to, message, idempotency_key=key_within(f"webhook {name}", delivery))
    return Receipt.model_validate(receipt, from_attributes=True)


@lru_cache(maxsize=1024)
def _compiled(name: str, field: str, text: str) -> Expression:
    return Expression(text, f"gateway.webhooks.{name}.{field}", "Pass over such deliveries with `when`.")


def _key_of(name: str, hook: WebhookSpec) -> bytes:
    if not (key := signatures.signing_key(hook.verify, os.environ.get(hook.secret_env, ""))):
        _warn_once(name, hook)
    return key


@lru_cache(maxsize=1024)
def _warn_once(name: str, hook: WebhookSpec) -> None:
    form = ", which is whsec_ and then base64" if hook.verify == "standard" else ""
    remedy = f"Set {hook.secret_env} to the provider's signing secret{form}."
    get_logger().warning("A webhook refuses every delivery", webhook=name, remedy=remedy)


def warn_of_bad_secrets(spec: GatewaySpec) -> None:
    for name, hook in spec.webhooks.items():
        _key_of(name, hook)
