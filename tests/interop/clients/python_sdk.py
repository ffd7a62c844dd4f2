"""The Python SDK as a client of a server on the Python SDK, directly and in each mode."""

import asyncio
import os
import sys
from pathlib import Path

from mcp import ClientSession, StdioServerParameters, stdio_client, types

SERVER = [sys.executable, str(Path(__file__).parents[1] / "servers" / "python_sdk.py")]
ENVIRONMENT = {"MCPOOL_BROKER_TIMEOUT": os.environ["MCPOOL_BROKER_TIMEOUT"]}
MODES = ["private", "reuse", "shared", "serial"]
ROOT, SAMPLE, NAME = "file:///project", "a sampled reply", "an elicited name"


async def on_list_roots(_context: object) -> types.ListRootsResult:
    return types.ListRootsResult(roots=[types.Root(uri=ROOT)])


async def on_sampling(_context: object, _params: object) -> types.CreateMessageResult:
    content = types.TextContent(type="text", text=SAMPLE)
    return types.CreateMessageResult(role="assistant", model="test", content=content)


async def on_elicitation(_context: object, _params: object) -> types.ElicitResult:
    return types.ElicitResult(action="accept", content={"name": NAME})


async def run_scenario(command: list[str]) -> list[object]:
    notifications: list[object] = []

    async def on_log(params: types.LoggingMessageNotificationParams) -> None:
        notifications.append(params.data)

    async def on_progress(progress: float, _total: float | None, _message: str | None) -> None:
        notifications.append(progress)

    async with (
        stdio_client(StdioServerParameters(command=command[0], args=command[1:], env=ENVIRONMENT)) as streams,
        ClientSession(
            *streams,
            list_roots_callback=on_list_roots,
            sampling_callback=on_sampling,
            elicitation_callback=on_elicitation,
            logging_callback=on_log,
        ) as session,
    ):
        initial_results = [await session.initialize(), await session.send_ping(), await session.list_tools()]
        count = await session.call_tool("count", {"to": 3}, progress_callback=on_progress)
        inputs = await session.call_tool("request_inputs")
        failure = await session.call_tool("fail")

    assert notifications == [1, 2, 3, "counted"], notifications
    assert inputs.structuredContent == {"result": [ROOT, SAMPLE, NAME]}, inputs
    assert failure.isError, failure
    return [initial_results, count, inputs, failure]


async def main() -> None:
    shim = [os.environ["MCPOOL"], "run", "--socket", os.environ["MCPOOL_SOCKET"]]
    commands = [SERVER] + [[*shim, "--mode", mode, "--", *SERVER] for mode in MODES]
    direct, *others = await asyncio.gather(*map(run_scenario, commands))
    for mode, transcript in zip(MODES, others, strict=True):
        assert transcript == direct, f"{mode}: {transcript}\ndirect: {direct}"


asyncio.run(main())
