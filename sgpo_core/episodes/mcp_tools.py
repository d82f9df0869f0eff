"""The tools of an MCP server. All episodes share one connection."""

import json
import os
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.types import INVALID_PARAMS, TextContent

from sgpo_core.config.environment import is_address
from sgpo_core.episodes.tools import BadCall, ToolFault, typed


@dataclass(frozen=True, eq=False)
class McpTool:
    client: Client
    schema: dict[str, Any]

    async def __call__(self, /, **arguments: Any) -> str:
        try:
            result = await self.client.call_tool(self.schema["function"]["name"], typed(arguments, self.schema))
        except Exception as error:
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise BadCall(error.message) from None
            raise ToolFault(f"the MCP server failed: {type(error).__name__}: {error}") from error
        text = "\n".join(own.text if isinstance(own, TextContent) else f"[{own.type}]" for own in result.content)
        if result.is_error:
            raise BadCall(text)
        return text or json.dumps(result.structured_content, ensure_ascii=False)


@asynccontextmanager
async def tools_at(server: str, seconds: float) -> AsyncIterator[list[McpTool]]:
    """`server` is an address, or the command that starts one."""
    program, *arguments = shlex.split(server)
    started = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
    # A notebook's own sys.stderr is no file that a process could write to.
    transport = server if is_address(server) else stdio_client(started, sys.__stderr__ or sys.stderr)
    # Longer than an episode waits, so that a slow tool is the model's problem and a silent start is ours.
    async with Client(transport, read_timeout_seconds=seconds + 1) as client:
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
        functions = (
            {"name": own.name, "description": own.description or "", "parameters": own.input_schema} for own in tools
        )
        yield [McpTool(client, {"type": "function", "function": own}) for own in functions]
