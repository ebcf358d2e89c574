"""An agent's connections to its model's server and its MCP servers, which its instances in a worker share."""

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar, Self

from guild.builtin.llm.props import LLMAgentProps

if TYPE_CHECKING:
    from guild.builtin.llm.mcp import McpServer
    from guild.builtin.llm.server import ModelServer


class Connections:
    _shared: ClassVar[dict[object, Self]] = {}

    def __init__(self, identity: object, model: "ModelServer", mcp: dict[str, "McpServer"]) -> None:
        self.model, self.mcp = model, mcp
        self._identity = identity
        self._holders = 0

    @classmethod
    async def acquire(cls, props: LLMAgentProps) -> Self:
        identity = asyncio.get_running_loop(), id(props)
        if identity not in cls._shared:
            # Each SDK takes about a second to import, for which the worker's other agents should not wait.
            server = await asyncio.to_thread(import_module, "guild.builtin.llm.server")
            if props.mcp_servers:
                mcp = await asyncio.to_thread(import_module, "guild.builtin.llm.mcp")
            if identity not in cls._shared:
                tools = {name: mcp.McpServer(name, each) for name, each in props.mcp_servers.items()}
                cls._shared[identity] = cls(identity, server.ModelServer(props), tools)
        connections = cls._shared[identity]
        connections._holders += 1
        return connections

    async def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            del self._shared[self._identity]
            await asyncio.gather(self.model.close(), *(each.close() for each in self.mcp.values()))
