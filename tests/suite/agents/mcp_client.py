"""Schedules a job through the official MCP client, over each transport and each handshake."""

import asyncio
import json
import sys

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent


async def schedule(client: Client, name: str) -> None:
    async with client:
        assert len((await client.list_tools()).tools) == 10

        job = {"name": name, "command": "Greet", "at": "2099-01-01T09:00:00"}
        assert (await client.call_tool("add_job", job)).is_error

        added = await client.call_tool("add_job", job | {"timezone": "Asia/Tokyo"})
        answer = added.content[0]
        assert isinstance(answer, TextContent) and not added.is_error, answer
        assert json.loads(answer.text)["next_fire_times"] == ["2099-01-01T09:00:00+09:00"]


async def main(binary: str, database_url: str, mcp_url: str, token: str) -> None:
    process = StdioServerParameters(command=binary, args=["mcp"], env={"DATABASE_URL": database_url})
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, trust_env=False) as http:
        for mode in ("auto", "legacy"):
            await schedule(Client(process, mode=mode), f"stdio-{mode}")
            transport = streamable_http_client(mcp_url, http_client=http)
            await schedule(Client(transport, mode=mode), f"http-{mode}")


asyncio.run(main(*sys.argv[1:]))
