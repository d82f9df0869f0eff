"""A real MCP server: over stdio, or over HTTP at the port that is given."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tests")


@server.tool()
def look(text: str) -> str:
    """Gives the last digit."""
    if text == "leave":
        os._exit(1)
    if not text:
        raise ToolError("there is no digit")
    return str(os.getpid()) if text == "pid" else text[-1]


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
