"""Calls the tool `write` of the server that the arguments start. SIGUSR1 cancels the calling task."""

import asyncio
import contextlib
import os
import signal
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client import stdio

# The SDK sends SIGTERM 2 s after EOF. That would end the call even if EOF had no effect.
assert hasattr(stdio, "PROCESS_TERMINATION_TIMEOUT")
stdio.PROCESS_TERMINATION_TIMEOUT = 600


async def call_write() -> None:
    server = StdioServerParameters(command=sys.argv[1], args=sys.argv[2:], env=dict(os.environ))
    async with stdio.stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        await session.call_tool("write")


async def main() -> None:
    task = asyncio.create_task(call_write())
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


asyncio.run(main())
