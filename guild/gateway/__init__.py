"""A guild's users over HTTP: REST, server-sent events, WebSocket and a chat page."""

from guild.gateway.app import create_app
from guild.gateway.caller import require_operator
from guild.gateway.identity import Identity, mint_token
from guild.gateway.limits import Limits

__all__ = ["Identity", "Limits", "create_app", "mint_token", "require_operator"]
