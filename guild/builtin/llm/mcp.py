"""The tools of an MCP server, through the `mcp` SDK. No other module here imports it or sees the token."""

import asyncio
import contextvars
import json
import os
from typing import Any

from mcp import Client, MCPError, StdioServerParameters
from mcp.client.oauth import BearerAuth
from mcp_types import CONNECTION_CLOSED, INVALID_PARAMS, CallToolResult, TextContent
from mcp_types import Tool as McpTool

from guild.builtin.llm.calls import Result
from guild.builtin.llm.props import McpServerProps
from guild.core.errors import GuildError

_MOST_PAGES = 100


class McpServer:
    """It connects when it is first used, and again after it has lost the server."""

    def __init__(self, name: str, props: McpServerProps) -> None:
        self._name, self._props = name, props
        self._client: asyncio.Future[Client] | None = None
        self._sessions: dict[asyncio.Future[Client], asyncio.Task[None]] = {}

    async def tools(self, timeout: float) -> list[McpTool]:
        """Listing changes nothing, so it is tried again if an old session turns out to be lost."""
        for tries_left in (bool(self._client), False):
            try:
                async with asyncio.timeout(timeout):
                    return await self._list(await self._connect())
            except Exception as error:
                self._drop()
                problem = (
                    f"was silent for {timeout:g} s" if isinstance(error, TimeoutError) else _cause(error)
                )
                if not tries_left:
                    break
        problem = problem.replace(token, "[token]") if (token := self._token()) else problem
        raise GuildError(f"The MCP server {self._name!r} cannot be used: {problem}. Check `mcp_servers`.")

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        try:
            result = await (await self._connect()).call_tool(name, arguments)
        except MCPError as error:
            if error.code == INVALID_PARAMS:
                return Result.failed(error.message)
            if error.code == CONNECTION_CLOSED:
                self._drop()
                return Result.unknown()
            raise
        return Result.failed(_text_of(result)) if result.is_error else Result(text=_text_of(result))

    async def close(self) -> None:
        self._drop()
        await asyncio.gather(*self._sessions.values(), return_exceptions=True)

    async def _list(self, client: Client) -> list[McpTool]:
        tools, cursor = [], None
        for _ in range(_MOST_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        return tools

    async def _connect(self) -> Client:
        if self._client not in self._sessions or self._client is None:
            self._client = client = asyncio.get_running_loop().create_future()
            # A session must be opened and closed in one task, and this one belongs to no handler.
            session = asyncio.create_task(self._hold(client), context=contextvars.Context())
            self._sessions[client] = session
            session.add_done_callback(lambda _: self._ended(client))
        return await asyncio.shield(self._client)

    async def _hold(self, opened: asyncio.Future[Client]) -> None:
        props = self._props
        if props.command:
            program, *args = props.command
            client = Client(StdioServerParameters(command=program, args=args, env=props.env, cwd=props.cwd))
        elif props.token_env and not self._token():
            raise GuildError(f"Its token is missing. Set {props.token_env} in the worker's environment")
        else:
            client = Client(str(props.url), auth=BearerAuth(self._token()) if props.token_env else None)
        async with client:
            opened.set_result(client)
            await asyncio.Event().wait()

    def _ended(self, client: asyncio.Future[Client]) -> None:
        session = self._sessions.pop(client)
        error = None if session.cancelled() else session.exception()
        if not client.done():
            client.set_exception(error or GuildError("The connection was closed"))
            client.exception()  # Whoever waited for it may have given up.

    def _drop(self) -> None:
        if self._client and (session := self._sessions.get(self._client)):
            session.cancel()
        self._client = None

    def _token(self) -> str:
        return os.environ.get(self._props.token_env or "", "").strip()


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).rstrip(".") or type(error).__name__


def _text_of(result: CallToolResult) -> str:
    texts = [
        part.text
        if isinstance(part, TextContent)
        else getattr(getattr(part, "resource", None), "text", f"[{part.type}, which you cannot open]")
        for part in result.content
    ]
    return "\n".join(texts) or json.dumps(result.structured_content, ensure_ascii=False)
