"""A reverse proxy on loopback that serves a gateway under a path, and nothing outside that path."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from tests.support.ports import HOST


@asynccontextmanager
async def prefix_proxy(url, prefix, *, websockets=True):
    """Yields the public address. As nginx does by default, it strips the prefix and replaces `Host`."""
    upstream, serving = urlsplit(url), set()

    async def serve(requests, client):
        serving.add(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await forward(requests, client)
        client.close()

    async def forward(requests, client):
        first, *lines = (await requests.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        method, path, version = first.split()
        if not path.startswith(f"{prefix}/"):
            client.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            return
        headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        headers |= {"host": upstream.netloc, "x-forwarded-host": headers["host"], "x-forwarded-for": HOST}
        if not (websockets and "upgrade" in headers):
            headers.pop("upgrade", None)
            headers["connection"] = "close"
        head = [f"{method} {path.removeprefix(prefix)} {version}", *map(": ".join, headers.items())]
        responses, server = await asyncio.open_connection(upstream.hostname, upstream.port)
        server.write("\r\n".join([*head, "", ""]).encode())
        await asyncio.gather(_copy(requests, server), _copy(responses, client))

    listener = await asyncio.start_server(serve, HOST, 0)
    try:
        yield f"http://{HOST}:{listener.sockets[0].getsockname()[1]}{prefix}/"
    finally:
        listener.close()
        for task in serving:
            task.cancel()
        await asyncio.gather(*serving)


async def _copy(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()
