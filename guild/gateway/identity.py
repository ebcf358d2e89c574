"""The three ways to learn who is calling: a token, the host application, or a name in development."""

import inspect
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Literal

import jwt
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from guild.core.durations import Duration, seconds
from guild.core.errors import InvalidValue
from guild.core.log import get_logger
from guild.core.threads import check_user_id
from guild.gateway.jwks import Provider, configured_provider
from guild.gateway.problems import Rejected

SECRET_VARIABLE = "GUILD_JWT_SECRET"
_TOKEN_SUBPROTOCOL = "bearer."
_SCOPE = re.compile(r"(agent|topic):[\w.*-]+")
_CLOCK_SKEW = 60
_SHORTEST_SECRET = 32  # RFC 7518 asks for a key as long as the hash.


@dataclass(frozen=True, slots=True)
class Identity:
    user_id: str
    operator: bool = False
    """Whether the console is open to them."""
    expires_at: float | None = None
    """When their sockets close, in seconds since the epoch."""
    scopes: tuple[str, ...] = ()
    """What a service may reach, as in `agent:order`. With any, this is a service and `user_id` its name."""


Identify = Callable[[HTTPConnection], Identity | str | Awaitable[Identity | str | None] | None]
SignInKind = Literal["token", "host", "development"]


def mint_token(
    user_id: str,
    *,
    secret: str | None = None,
    ttl: Duration = 3600,
    operator: bool = False,
    allow: Iterable[str] = (),
) -> str:
    """A token that names this user until `ttl` has passed. It cannot be withdrawn before then.

    With scopes in `allow`, such as `agent:order` or `topic:fees.*`, it names a service instead.
    """
    if not (secret := secret or os.environ.get(SECRET_VARIABLE)):
        raise InvalidValue(
            f"There is no secret to sign with. Set {SECRET_VARIABLE} to the gateway's secret. "
            "`openssl rand -hex 32` makes one."
        )
    claims = {"sub": check_user_id(user_id), "exp": ceil(time.time() + seconds(ttl))}
    if scopes := [_check_scope(each) for each in (allow.split() if isinstance(allow, str) else allow)]:
        claims["scope"] = " ".join(scopes)
    if operator:
        if scopes:
            raise InvalidValue("A token is a service's or an operator's, not both. Make one of each.")
        claims["operator"] = True
    try:
        return jwt.encode(claims, secret, "HS256")
    except jwt.InvalidKeyError as error:
        raise InvalidValue(f"The secret cannot sign HS256 tokens: {error}") from None


def _check_scope(scope: str) -> str:
    if not _SCOPE.fullmatch(scope):
        raise InvalidValue(
            f"{scope!r} is not a scope. Write agent:NAME or topic:NAME, where NAME may have *."
        )
    return scope


def unauthorized(detail: str) -> Rejected:
    return Rejected(401, "unauthorized", detail)


@dataclass(frozen=True, slots=True)
class TokenSignIn:
    """Accepts tokens that are signed with the secret, or by the identity provider.

    A token's header only picks one of the gateway's keys. Each key has one algorithm of its own.
    """

    secret: str | None = field(repr=False)
    provider: Provider | None = None
    kind: SignInKind = "token"

    async def __call__(self, connection: HTTPConnection) -> Identity:
        token, provider = _token_of(connection), self.provider
        try:
            if provider and self.secret and jwt.get_unverified_header(token).get("alg") == "HS256":
                provider = None
            if provider:
                key = await provider.key(jwt.get_unverified_header(token).get("kid"))
                claims = _decode(
                    token, key, key.algorithm_name, issuer=provider.issuer, audience=provider.audience
                )
            else:
                claims = _decode(token, self.secret, "HS256")
            # The leeway is for a token that is new. One that has run out could hold no socket open.
            if (expires_at := float(claims["exp"])) <= time.time():
                raise jwt.ExpiredSignatureError
        except (jwt.InvalidTokenError, TypeError, OverflowError) as error:
            raise unauthorized(_why_not_from(provider, error) or _why_refused(error)) from None
        return Identity(claims["sub"], claims.get("operator") is True, expires_at, _scopes_in(claims))


def _decode(token: str, key: Any, algorithm: str, **expected: Any) -> dict[str, Any]:
    return jwt.decode(
        token, key, [algorithm], options={"require": ["exp", "sub"]}, leeway=_CLOCK_SKEW, **expected
    )


def _scopes_in(claims: dict[str, Any]) -> tuple[str, ...]:
    """Providers give users scopes too, such as `openid`. Only Guild's own make a service."""
    scope = claims.get("scope")
    listed = scope.split() if isinstance(scope, str) else scope if isinstance(scope, list) else ()
    return tuple(each for each in map(str, listed) if each.startswith(("agent:", "topic:")))


def _why_not_from(provider: Provider | None, error: Exception) -> str | None:
    if provider is None:
        return None
    match error:
        case jwt.InvalidAudienceError() | jwt.MissingRequiredClaimError(claim="aud"):
            return f"The token's audience (`aud`) is not {provider.audience!r}."
        case jwt.InvalidIssuerError() | jwt.MissingRequiredClaimError(claim="iss"):
            return f"The token's issuer (`iss`) is not {provider.issuer!r}."
        case jwt.InvalidSignatureError() | jwt.InvalidAlgorithmError():
            return "The token's signature or algorithm is not that of the provider's key that it names."
    return None


def _why_refused(error: Exception) -> str:
    """PyJWT checks the signature before the claims, so a forged token learns nothing about those."""
    match error:
        case jwt.ExpiredSignatureError():
            return "The token has expired. Get a new one."
        case jwt.ImmatureSignatureError():
            return (
                f"The token is not valid yet: its `iat` or `nbf` is over {_CLOCK_SKEW} s in the future. "
                "Check the clocks of its issuer and of this gateway."
            )
        case jwt.InvalidAudienceError():
            return "The token names an audience (`aud`), and this gateway has none. Leave that claim out."
        case jwt.MissingRequiredClaimError():
            return f"The token lacks the claim `{error.claim}`. It needs `sub` and `exp`."
        case jwt.InvalidSignatureError():
            return "The token's signature was not made with this gateway's secret. `guild token` makes one."
        case jwt.InvalidAlgorithmError():
            return "The token's algorithm is not HS256, which is the only one that this gateway accepts."
        case jwt.InvalidTokenError():
            return f"The token is malformed: {str(error)[:200].rstrip('.')}. `guild token` makes one."
    return "The token is malformed: `exp`, `iat` and `nbf` must be numbers of seconds."


def _token_of(connection: HTTPConnection) -> str:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    # The subprotocols are the one header that a browser lets a page set on a WebSocket.
    for offered in connection.scope.get("subprotocols", ()):
        if offered.startswith(_TOKEN_SUBPROTOCOL):
            return str(offered.removeprefix(_TOKEN_SUBPROTOCOL))
    raise unauthorized("Send a token in the header `Authorization: Bearer <token>`.")


@dataclass(frozen=True, slots=True)
class HostSignIn:
    identify: Identify
    kind: SignInKind = "host"

    async def __call__(self, connection: HTTPConnection) -> Identity:
        found: Identity | str | Awaitable[Identity | str | None] | None
        if inspect.iscoroutinefunction(self.identify):
            found = self.identify(connection)
        else:
            found = await run_in_threadpool(self.identify, connection)
        named = await found if inspect.isawaitable(found) else found
        if not named:
            raise unauthorized("You are not signed in.")
        return named if isinstance(named, Identity) else Identity(named)


@dataclass(frozen=True, slots=True)
class DevelopmentSignIn:
    """Accepts any user name without proof, which is why `Guard` then admits only this machine."""

    kind: SignInKind = "development"

    async def __call__(self, connection: HTTPConnection) -> Identity:
        if not (user_id := connection.query_params.get("user")):
            raise unauthorized(f"This gateway has no {SECRET_VARIABLE}, so pick a user: add ?user=alice.")
        return Identity(user_id, operator=True)


SignIn = TokenSignIn | HostSignIn | DevelopmentSignIn


def choose_sign_in(secret: str | None, identify: Identify | None) -> SignIn:
    if identify and secret:
        raise InvalidValue("Give create_app either `secret` or `identify`, not both.")
    if identify:
        return HostSignIn(identify)
    secret, provider = secret or os.environ.get(SECRET_VARIABLE), configured_provider()
    if secret and len(secret.encode()) < _SHORTEST_SECRET:
        get_logger().warning(
            f"The gateway's secret has under {_SHORTEST_SECRET} bytes, so whoever has a token may be "
            "able to guess it. `openssl rand -hex 32` makes a good one."
        )
    return TokenSignIn(secret, provider) if secret or provider else DevelopmentSignIn()
