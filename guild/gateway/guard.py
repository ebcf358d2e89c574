"""The middleware that checks where each request comes from, and how big it is."""

import os
from collections.abc import Collection
from ipaddress import ip_address
from typing import Any, cast

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from guild.gateway.identity import SECRET_VARIABLE, SignInKind
from guild.gateway.problems import Rejected, response_for

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    """Tell from its spelling alone whether a host is loopback.

    Names are not resolved, because anybody can point a name at a loopback address.
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(
        self, app: ASGIApp, *, sign_in: SignInKind, origins: Collection[str], max_body_bytes: int
    ) -> None:
        self._app = app
        self._sign_in = sign_in
        self._origins = origins
        self._max_body_bytes = max_body_bytes
        # uvicorn applies a proxy's forwarded address and scheme, but leaves its forwarded host to the app.
        trusted = os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1,::1")
        self._proxies = ProxyHeadersMiddleware(cast(Any, app), trusted).trusted_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, received = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _RESPONSE_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        try:
            if self._sign_in == "development":
                _check_local(scope, headers)
            # A browser adds cookies to another site's requests, but never a token.
            if self._sign_in != "token":
                self._check_origin(scope, headers)
            if (length := headers.get("content-length", "")).isdecimal():
                self._check_size(int(length))
        except (Rejected, HTTPException) as error:
            return await response_for(error)(scope, receive, send_with_headers)
        return await self._app(scope, receive_within_limit, send_with_headers)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            # FastAPI turns any other error that comes from reading a body into a 400.
            raise HTTPException(413, f"The body is too large: the limit is {self._max_body_bytes} bytes.")

    def _check_origin(self, scope: Scope, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or origin in self._origins:
            return
        hosts = [headers.get("host", "")]
        if self._came_through_trusted_proxy(scope):
            hosts.append(headers.get("x-forwarded-host", "").partition(",")[0].strip())
        scheme, _, site = origin.lower().partition("://")
        usual_port = ":443" if scheme == "https" else ":80"
        is_ours = bool(site) and site in (host.lower().removesuffix(usual_port) for host in hosts)
        # A request that looks plain may have had its TLS ended by a proxy, so only the reverse is refused.
        if not is_ours or (scope.get("scheme") in ("https", "wss") and scheme != "https"):
            raise Rejected(403, "forbidden", f"Pages at {origin[:200]} are not among the allowed origins.")

    def _came_through_trusted_proxy(self, scope: Scope) -> bool:
        """When uvicorn trusts a proxy, it replaces the peer with the forwarded address, which has port 0."""
        peer = scope.get("client")
        return peer is not None and (peer[1] == 0 or peer[0] in self._proxies)


def _check_local(scope: Scope, headers: Headers) -> None:
    """Refuse a request that does not come directly from this machine.

    Each request is checked, because a mounted gateway does not choose its address, and a reverse proxy makes
    every client look local.
    """
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    peer = scope.get("client")
    proxied = any(each in headers for each in ("forwarded", "x-forwarded-for", "x-real-ip"))
    if proxied or not is_loopback(name) or (peer and not is_loopback(peer[0])):
        raise Rejected(
            403,
            "forbidden",
            f"This gateway has no {SECRET_VARIABLE}, so it serves only its own machine, as localhost.",
        )
