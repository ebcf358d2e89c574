"""A real gateway on loopback, on the test's own event loop, and clients for it."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import httpx
from websockets.asyncio.client import connect

from guild.gateway import Limits, create_app, mint_token
from guild.gateway.server import Server
from tests.support.ports import HOST
from tests.support.waiting import eventually

SECRET = "a secret for tests, long enough for HS256 and HS512 as well, really"
PATIENCE = 30


def token_for(user, **options):
    return mint_token(user, secret=SECRET, **options)


def bearer(user, **options):
    return {"Authorization": f"Bearer {token_for(user, **options)}"}


@asynccontextmanager
async def serving(guild, url=None, *, port=0, limits=None, **options):
    """`options` go to `create_app`. The secret is `SECRET` unless they name another way to sign in."""
    if "identify" not in options:
        options.setdefault("secret", SECRET)
    limits = Limits(**{"rate": 10_000, "burst": 10_000, "ready_timeout": PATIENCE, **(limits or {})})
    app = create_app(guild, url, limits=limits, **options)
    server = Server(app, HOST, port)
    task = asyncio.create_task(server.serve_until_cancelled())
    try:
        await eventually(lambda: server.started or (task.done() and task.result()), PATIENCE)
        async with httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, trust_env=False) as http:
            yield Site(app, server.url, http)
    finally:
        task.cancel()
        await asyncio.wait([task])


class Site:
    def __init__(self, app, url, http):
        self.app = app
        self.url = url
        self.http = http

    @property
    def open_sockets(self):
        return len(self.app.state.gateway.sockets)

    async def call(self, user, method, path, body=None, headers=None):
        return await self.http.request(method, path, json=body, headers=bearer(user) | (headers or {}))

    async def get(self, user, path):
        return (await self.call(user, "GET", path)).raise_for_status().json()

    async def say(self, user, content, **fields):
        response = await self.call(user, "POST", "/v1/chat", {"content": content, **fields})
        return response.raise_for_status().json()

    async def ask(self, user, content, **fields):
        response = await self.call(user, "POST", "/v1/chat?wait=true", {"content": content, **fields})
        return response.raise_for_status().json()["text"]

    async def fuzz(self, headers, folder, *options):
        """Run schemathesis on the gateway's description, and return its report if it finds nothing."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{self.url}/openapi.json"),
            *("--header", f"Authorization: {headers['Authorization']}"),
            *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
            *("--phases", "coverage,fuzzing", "--max-examples", "20", "--seed", "1"),
            *("--suppress-health-check", "all", "--request-timeout", "30", *options),
            cwd=folder,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            report = (await process.communicate())[0].decode()
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0, report
        return report

    def connect(self, path="/v1/ws", **options):
        return connect(self.url.replace("http", "ws") + path, proxy=None, open_timeout=PATIENCE, **options)

    @asynccontextmanager
    async def ws(self, user, after=None, **claims):
        path = f"/v1/ws?after={after}" if after else "/v1/ws"
        async with self.connect(path, additional_headers=bearer(user, **claims)) as socket:
            frames = Frames(json.loads(text) async for text in socket)
            frames.socket = socket
            frames.ready = await frames.next()
            yield frames

    @asynccontextmanager
    async def sse(self, user, after=None, **claims):
        headers = bearer(user, **claims) | ({"Last-Event-ID": after} if after else {})
        async with self.http.stream("GET", "/v1/events", headers=headers) as response:
            frames = Frames(_read_events(response.raise_for_status()))
            frames.ready = await frames.next()
            yield frames


async def _read_events(response):
    event_id = None
    async for line in response.aiter_lines():
        name, _, value = line.partition(":")
        if name == "id":
            event_id = value.strip()
        elif name == "data":
            frame = json.loads(value)
            assert event_id == frame.get("cursor", "" if frame.get("status") == 410 else event_id)
            yield frame


class Frames:
    """What a WebSocket or an event stream brings."""

    def __init__(self, source):
        self._source = source

    async def next(self):
        """None once the gateway has closed the stream."""
        async with asyncio.timeout(PATIENCE):
            return await anext(self._source, None)

    async def until(self, **wanted):
        """All frames up to and with the first that has these fields."""
        frames = [await self.next()]
        while not wanted.items() <= frames[-1].items():
            frames.append(await self.next())
        return frames

    async def command(self, **fields):
        """Send a frame, and return its `ok` or `error`. Events that come in between are dropped."""
        await self.socket.send(json.dumps({"ref": "mine", **fields}))
        return (await self.until(ref="mine"))[-1]
