"""An MCP server, as a program on its standard streams, or over HTTP with a token."""

import os

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("files")


@server.tool()
def read(name: str) -> str:
    """Read a file."""
    if not os.path.exists(name):
        raise ToolError("There is no such file.")
    with open(name) as file:
        return file.read()


@server.tool()
def remove(name: str) -> str:
    os.remove(name)
    return "removed"


@server.tool()
def crash() -> str:
    os._exit(1)


def guarded(app):
    async def check(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer sesame") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    return check


def over_http(port):
    return uvicorn.Server(uvicorn.Config(guarded(server.streamable_http_app()), port=port, log_level="error"))


if __name__ == "__main__":
    server.run()
