"""A server on the Python SDK that sends progress, logs, and each type of server request."""

from mcp.server.fastmcp import Context, FastMCP
from mcp.types import SamplingMessage, TextContent
from pydantic import BaseModel

server = FastMCP("python", log_level="ERROR")


class Name(BaseModel):
    name: str


@server.tool()
async def count(to: int, context: Context) -> str:
    for step in range(1, to + 1):
        await context.report_progress(step, to)
    await context.warning("counted")
    return f"counted to {to}"


@server.tool()
async def request_inputs(context: Context) -> list[str]:
    prompt = SamplingMessage(role="user", content=TextContent(type="text", text="hello"))
    roots = await context.session.list_roots()
    sample = await context.session.create_message([prompt], max_tokens=10)
    form = await context.elicit("Who is it?", Name)
    return [str(roots.roots[0].uri), sample.content.text, form.data.name]


@server.tool()
def fail() -> str:
    raise ValueError("intentional failure")


server.run()
