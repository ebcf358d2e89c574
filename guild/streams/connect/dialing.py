"""Opens a connection to one server, and logs in."""

import asyncio
from collections.abc import Sequence
from typing import Any

from guild.streams.connect.refusals import Rejection, refused_login, rejection_in
from guild.streams.connect.tls import WrongName, failed_handshake
from guild.streams.connect.urls import Access, Address
from guild.streams.wire import Command, Dismissed, ReplyError, SocketWire


async def dial(
    address: Address | str, access: Access, commands: Sequence[Command], timeout: float, *, name: str = ""
) -> tuple[SocketWire, list[Any]]:
    """Connect to a host or a socket's path, and return the connection with its replies to `commands`.

    The certificate must be for the host, or for the other `name` that the server goes by. Raises `OSError`.
    """
    credentials = await access.login.credentials()
    try:
        wire = await _open(address, access, "", access.connect_timeout or timeout)
    except WrongName:
        if not name:
            raise
        wire = await _open(address, access, name, access.connect_timeout or timeout)
    try:
        return wire, await _log_in(wire, access, credentials, commands, timeout)
    except BaseException:
        wire.close()
        raise


async def _open(address: Address | str, access: Access, name: str, timeout: float) -> SocketWire:
    loop, context = asyncio.get_running_loop(), access.tls and access.tls.context()
    async with asyncio.timeout(timeout) as deadline:
        if isinstance(address, str):
            return (await loop.create_unix_connection(SocketWire, address))[1]
        transport, wire = await loop.create_connection(SocketWire, *address)
    if context:
        # The handshake is a step of its own, to tell a port without TLS from one where nothing listens.
        try:
            async with asyncio.timeout_at(deadline.when()):
                secured = await loop.start_tls(transport, wire, context, server_hostname=name or address[0])
        except BaseException as error:
            transport.abort()
            if isinstance(error, OSError):
                raise failed_handshake(error) from None
            raise
        wire.connection_made(secured)
    return wire


async def _log_in(
    wire: SocketWire, access: Access, credentials: Sequence[str], commands: Sequence[Command], timeout: float
) -> list[Any]:
    login = [("AUTH", *credentials)] if credentials else []
    try:
        replies = await wire.exchange([*login, *commands], timeout)
    except Dismissed as dismissal:
        replies = [dismissal.reply]
        if not rejection_in(dismissal.reply):
            raise _hung_up(access) from None
    except TimeoutError:
        raise
    except OSError:
        raise _hung_up(access) from None
    first = replies[0]
    if isinstance(first, ReplyError) and first.code != "NOAUTH" and (rejection := rejection_in(first)):
        raise rejection
    # A server that asks for no password is as good as one that accepts the password.
    refused = login and "without any password configured" not in str(first)
    if isinstance(first, ReplyError) and (refused or first.code == "NOAUTH"):
        raise refused_login(first, access.login.remedy, lasting=not access.login.rotates)
    return replies[len(login) :]


def _hung_up(access: Access) -> Rejection:
    guess = (
        "If it wants a client certificate, give one that it trusts with ssl_certfile and ssl_keyfile."
        if access.tls
        else "If that port speaks TLS, use rediss:// in place of redis://."
    )
    return Rejection(
        f"took the connection, but gave no reply in Redis's protocol. {guess} Otherwise check the port, "
        "and the server behind any proxy there."
    )
