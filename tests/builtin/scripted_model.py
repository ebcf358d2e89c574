"""A chat completions server on loopback that answers from a script."""

import asyncio
import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

HANG = object()
"""In a reply: send nothing more, and wait for the client to hang up."""
_CHUNK = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}


@dataclass
class Status:
    code: int
    message: str
    headers: dict[str, str] = field(default_factory=dict)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def ending(reason):
    return [
        chunk(reason),
        {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}},
    ]


def says(*pieces):
    return [*(chunk(content=piece) for piece in pieces), *ending("stop")]


def calls(*wanted, saying=None, id="id"):
    """Each call is a name and its arguments, which arrive in two pieces."""
    chunks = [chunk(content=saying)]
    for index, (name, arguments) in enumerate(wanted):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        first = {"index": index, "id": f"{id}{index}", "type": "function"}
        first["function"] = {"name": name, "arguments": text[:3]}
        chunks += (
            chunk(tool_calls=[first]),
            chunk(tool_calls=[{"index": index, "function": {"arguments": text[3:]}}]),
        )
    return [*chunks, *ending("tool_calls")]


class ScriptedModel:
    def __init__(self):
        self.requests = []
        self.keys = []
        self.heads = []
        self.hang_ups = 0
        self._replies = deque()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    def will(self, *replies):
        self._replies.extend(replies)

    def reply_to(self, request):
        return self._replies.popleft() if self._replies else Status(400, "The script has ended.")

    def tool_results(self):
        return [message["content"] for message in self.requests[-1]["messages"] if message["role"] == "tool"]

    async def _serve(self, reader, writer):
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = int(re.search(r"(?i)content-length: (\d+)", head)[1])
            self.requests.append(json.loads(await reader.readexactly(length)))
            self.heads.append(head)
            self.keys.append(re.search(r"(?i)authorization: Bearer (.*)\r", head)[1])
            await self._reply(self.reply_to(self.requests[-1]), reader, writer)
        finally:
            writer.close()

    async def _reply(self, reply, reader, writer):
        if isinstance(reply, Status):
            body = json.dumps({"error": {"message": reply.message}})
            headers = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
            writer.write(f"HTTP/1.1 {reply.code} No\r\n{headers}Connection: close\r\n\r\n{body}".encode())
            return
        if isinstance(reply, dict):  # For a request that is not streamed.
            head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"
            writer.write(f"{head}{json.dumps(_CHUNK | reply)}".encode())
            return
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        for each in reply:
            if each is HANG:
                with suppress(ConnectionError):
                    await reader.read()
                self.hang_ups += 1
                return
            writer.write(f"data: {json.dumps(_CHUNK | each)}\n\n".encode())
        writer.write(b"data: [DONE]\n\n")
