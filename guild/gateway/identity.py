"""The three ways to learn who is calling: a token, the host application, or a name in development."""

import inspect
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import ceil
from typing import Literal

import jwt
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from guild.core.durations import Duration, seconds
from guild.core.errors import InvalidValue
from guild.core.ids import check_user_id
from guild.gateway.problems import Rejected

SECRET_VARIABLE = "GUILD_JWT_SECRET"
_TOKEN_SUBPROTOCOL = "bearer."


@dataclass(frozen=True, slots=True)
class Identity:
    user_id: str
    operator: bool = False
    """Whether the console is open to them."""
    expires_at: float | None = None
    """When their sockets close, in seconds since the epoch."""


Identify = Callable[[HTTPConnection], Identity | str | Awaitable[Identity | str | None] | None]
SignInKind = Literal["token", "host", "development"]


def mint_token(
    user_id: str, *, secret: str | None = None, ttl: Duration | str = 3600, operator: bool = False
) -> str:
    """A token that names this user until `ttl` has passed. It cannot be withdrawn before then."""
    if not (secret := secret or os.environ.get(SECRET_VARIABLE)):
        raise InvalidValue(
            f"There is no secret to sign with. Set {SECRET_VARIABLE} to the gateway's secret. "
            "`openssl rand -hex 32` makes one."
        )
    claims = {"sub": check_user_id(user_id), "exp": ceil(time.time() + seconds(ttl))}
    try:
        return jwt.encode(claims | ({"operator": True} if operator else {}), secret, "HS256")
    except jwt.InvalidKeyError as error:
        raise InvalidValue(f"The secret cannot sign HS256 tokens: {error}") from None


def unauthorized(detail: str) -> Rejected:
    return Rejected(401, "unauthorized", detail)


@dataclass(frozen=True, slots=True)
class TokenSignIn:
    secret: str = field(repr=False)
    kind: SignInKind = "token"

    async def __call__(self, connection: HTTPConnection) -> Identity:
        try:
            claims = jwt.decode(
                _token_of(connection), self.secret, ["HS256"], options={"require": ["exp", "sub"]}
            )
            return Identity(claims["sub"], claims.get("operator") is True, float(claims["exp"]))
        except jwt.ExpiredSignatureError:
            raise unauthorized("The token has expired. Get a new one.") from None
        except (jwt.InvalidTokenError, TypeError, OverflowError):
            raise unauthorized(
                "The token is not valid. It needs `sub`, `exp` and an HS256 signature "
                "by this gateway's secret. `guild token` makes one."
            ) from None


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
    if secret := secret or os.environ.get(SECRET_VARIABLE):
        return TokenSignIn(secret)
    return DevelopmentSignIn()
