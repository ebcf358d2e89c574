"""An identity provider, and its public keys, which are fetched from its JWKS address and kept fresh."""

import asyncio
import os
from contextlib import suppress
from math import inf
from time import monotonic
from urllib.parse import urlsplit

import jwt

from guild.core.errors import InvalidValue, describe
from guild.core.log import get_logger
from guild.gateway.limits import Limits, Rates
from guild.gateway.problems import Rejected

_VARIABLES = ("GUILD_JWKS_URL", "GUILD_JWT_ISSUER", "GUILD_JWT_AUDIENCE")
_FRESH_FOR = 300
_USABLE_FOR = 3600
_FETCH_TIMEOUT = 5
_FETCHES = Limits(rate=0.1, burst=3)


class Provider:
    """Its keys are fetched when they are no longer fresh, and when a token names an unknown one.

    Anybody can send such a token, so fetches are rate-limited, and callers share the one that is under way.
    """

    def __init__(self, url: str, issuer: str, audience: str) -> None:
        self.issuer = issuer
        self.audience = audience
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=_FETCH_TIMEOUT)
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_at = -inf
        self._failing = False
        self._fetches = Rates(_FETCHES)
        self._fetching: asyncio.Task[None] | None = None

    async def key(self, key_id: str | None) -> jwt.PyJWK:
        """The key that a token's `kid` names. Raises a 401, or a 503 if the provider cannot say."""
        if key_id and (key := self._kept(key_id, _FRESH_FOR)):
            return key
        # While the provider is away, a key that is merely old is used without waiting for it.
        if key_id and (fetching := self._refresh()) and not (self._failing and self._kept(key_id)):
            await asyncio.wait([fetching], timeout=_FETCH_TIMEOUT)
            self._failing |= not fetching.done()
        if key := self._kept(key_id):
            return key
        if key_id and self._failing:
            detail = "The identity provider's keys cannot be fetched. Try again shortly."
            raise Rejected(503, "unavailable", detail, retry_after=1 / _FETCHES.rate)
        raise Rejected(401, "unauthorized", "The token's `kid` names none of the identity provider's keys.")

    def _kept(self, key_id: str | None, max_age: float = _USABLE_FOR) -> jwt.PyJWK | None:
        return self._keys.get(key_id) if monotonic() - self._fetched_at < max_age else None

    def _refresh(self) -> asyncio.Task[None] | None:
        if self._fetching is None:
            with suppress(Rejected):
                self._fetches.take("", monotonic())
                self._fetching = asyncio.create_task(self._fetch(), name="guild-gateway-jwks")
        return self._fetching

    async def _fetch(self) -> None:
        try:
            keys = await asyncio.to_thread(self._client.get_signing_keys)
        except (jwt.PyJWTError, OSError, ValueError) as error:
            get_logger().warning("The identity provider's keys cannot be fetched", why=describe(error))
            self._failing = True
        else:
            # A symmetric key at a public address would let any reader sign tokens.
            self._keys = {key.key_id: key for key in keys if key.key_type != "oct"}
            self._fetched_at, self._failing = monotonic(), False
        finally:
            self._fetching = None


def configured_provider() -> Provider | None:
    """The provider that the environment names, if it names one."""
    url, issuer, audience = values = [os.environ.get(name, "") for name in _VARIABLES]
    if not any(values):
        return None
    if missing := [name for name, value in zip(_VARIABLES, values, strict=True) if not value]:
        raise InvalidValue(
            f"Set {' and '.join(missing)} too. An identity provider needs its keys' address, its issuer "
            "and an audience, or a token that was meant for another application would be accepted."
        )
    if urlsplit(url).scheme not in ("http", "https"):
        raise InvalidValue(f"{_VARIABLES[0]} must be a whole address, as in https://id.example/jwks.json.")
    return Provider(url, issuer, audience)
