"""A server whose tool `write` commits once the file `release` exists. Logs its events to write.log."""

from pathlib import Path

import anyio
from mcp.server.fastmcp import FastMCP

server = FastMCP("write", log_level="ERROR")


def log_event(event: str) -> None:
    with open("write.log", "a") as log:
        print(event, file=log)


@server.tool()
async def write() -> None:
    log_event("started")
    try:
        while not Path("release").exists():
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        log_event("cancelled")
        raise
    log_event("committed")


server.run()
