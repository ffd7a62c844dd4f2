"""Checks the broker against the schemas and examples of the MCP specification.

The script acts as both the hosts and the servers. Each example must pass through unchanged except for its
ids, in each mode, and each message that the broker generates must validate.

Usage: check.py BUILD_DIR SCHEMA_DIR
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import (
    CALL_PARAMS,
    META_PREFIX,
    MODERN_PARAMS,
    MODERN_REVISION,
    Harness,
    JsonObject,
    Peer,
    open_harness,
)
from scenarios import LEGACY_SCENARIOS, MODERN_SCENARIOS

MODES = ["private", "reuse", "shared", "serial"]
FRAGMENTS_KEY = '"x-parts"'
ID_PATTERN = r'("[^"]*"|\d+)'


class Examples:
    """The example files by type, each on one line with its whitespace preserved."""

    def __init__(self, directory: Path) -> None:
        self.files = {
            path: path.read_text().strip().replace("\n", " ") for path in directory.glob("*/*.json")
        }
        if not self.files:
            sys.exit(f"no examples in {directory}")

    def __getitem__(self, pattern: str) -> list[str]:
        return [text for path, text in sorted(self.files.items()) if re.fullmatch(pattern, path.parent.name)]


def replace_value(line: str, key: str, value: object) -> str:
    """Replaces the value of the first member called `key`, and no other byte of the message."""
    message, *parts = line.partition(FRAGMENTS_KEY)
    message = re.sub(
        rf'("{key}"\s*:\s*){ID_PATTERN}', lambda match: match[1] + json.dumps(value), message, count=1
    )
    return "".join([message, *parts])


def replace_id(line: str, value: object) -> str:
    return replace_value(replace_value(line, "id", value), f"{META_PREFIX}subscriptionId", value)


def make_request(method: str, params: str) -> str:
    return f'{{"jsonrpc": "2.0", "id": "wrapped", "method": "{method}", "params": {params}}}'


def make_response(member: str, value: str) -> str:
    return f'{{"jsonrpc": "2.0", "id": "wrapped", "{member}": {value}}}'


def generate_exchanges(examples: Examples) -> Iterator[tuple[str, str]]:
    """Yields (request, response) pairs that together contain every example except the notifications."""
    [call] = examples["CallToolRequest"]
    [call_response] = examples["CallToolResultResponse"]
    for name in ["CallTool", "Complete", "GetPrompt", "ReadResource", "ListPrompts", "ListResources",
                 "ListResourceTemplates", "ListTools"]:  # fmt: skip
        [request] = examples[f"{name}Request"]
        yield from ((request, response) for response in examples[f"{name}ResultResponse"])
        yield from ((request, make_response("result", result)) for result in examples[f"{name}Result"])
        method = json.loads(request)["method"]
        for params in examples[f"{name}RequestParams"]:
            yield make_request(method, params), examples[f"{name}ResultResponse"][0]
    for result in examples["InputRequiredResult"]:
        yield call, make_response("result", result)
    for error in examples[".*Error"]:
        yield call, error if "jsonrpc" in json.loads(error) else make_response("error", error)

    # The other examples are fragments of messages. They are sent in a member that the broker does not know.
    parts = f"{FRAGMENTS_KEY}: [{', '.join(examples['.*'])}]"
    yield f"{call[:-1]}, {parts}}}", f"{call_response[:-1]}, {parts}}}"


def assert_unchanged(actual: str, expected: str) -> None:
    if actual != expected:
        sys.exit(f"message changed in transit:\n  expected {expected}\n  actual   {actual}")


def check_forwarded_to_server(host: Peer, server: Peer, request: str) -> JsonObject:
    """Checks the request that the host has sent, and returns it as the server receives it."""
    line = server.read()
    forwarded: JsonObject = json.loads(line)
    token = forwarded["params"].get("_meta", {}).get("progressToken")
    assert_unchanged(line, replace_value(replace_id(request, forwarded["id"]), "progressToken", token))
    host.request_id, server.request_id = json.loads(request)["id"], forwarded["id"]
    return forwarded


def open_call(harness: Harness, mode: str, request: str) -> tuple[Peer, Peer, JsonObject]:
    host = harness.start_host(MODERN_REVISION, "--mode", mode, "--drain-timeout", "100ms")
    host.write(request)
    server = harness.accept_server(MODERN_REVISION)
    return host, server, check_forwarded_to_server(host, server, request)


def check_forwarded_to_host(host: Peer, server: Peer, line: str) -> None:
    server.write(replace_id(line, server.request_id))
    assert_unchanged(host.read(), replace_id(line, host.request_id))


def check_exchanges(harness: Harness, examples: Examples, mode: str) -> None:
    for request, response in generate_exchanges(examples):
        with harness.open_scenario():
            host, server, _ = open_call(harness, mode, request)
            check_forwarded_to_host(host, server, response)


def check_discover(harness: Harness, examples: Examples, mode: str) -> None:
    [request] = examples["DiscoverRequest"]
    wrapped = [make_response("result", result) for result in examples["DiscoverResult"]]
    for response in examples["DiscoverResultResponse"] + wrapped:
        with harness.open_scenario():
            host = harness.start_host(MODERN_REVISION, "--mode", mode)
            host.write(request)
            probe = harness.accept_server(MODERN_REVISION)
            probe.write(replace_id(response, probe.expect("server/discover")["id"]))
            assert_unchanged(host.read(), replace_id(response, json.loads(request)["id"]))


def check_listen(harness: Harness, examples: Examples, mode: str) -> None:
    [request] = examples["SubscriptionsListenRequest"]
    notifications = examples["SubscriptionsAcknowledgedNotification"]
    notifications += examples[".*ListChangedNotification|ResourceUpdatedNotification"]
    wrapped = [make_response("result", result) for result in examples["SubscriptionsListenResult"]]
    for response in examples["SubscriptionsListenResultResponse"] + wrapped:
        with harness.open_scenario():
            host, server, _ = open_call(harness, mode, request)
            for line in [*notifications, response]:
                check_forwarded_to_host(host, server, line)


def check_notifications(harness: Harness, examples: Examples, mode: str) -> None:
    [progress] = examples["ProgressNotification"]
    [log] = examples["LoggingMessageNotification"]
    [cancel] = examples["CancelledNotification"]
    token = json.loads(progress)["params"]["progressToken"]
    meta = {**MODERN_PARAMS["_meta"], "progressToken": token, f"{META_PREFIX}logLevel": "debug"}
    request = make_request("tools/call", json.dumps({**CALL_PARAMS, "_meta": meta}))
    with harness.open_scenario():
        host, server, forwarded = open_call(
            harness, mode, replace_id(request, json.loads(cancel)["params"]["requestId"])
        )
        server.write(replace_value(progress, "progressToken", forwarded["params"]["_meta"]["progressToken"]))
        assert_unchanged(host.read(), progress)
        check_forwarded_to_host(host, server, log)
        host.write(cancel)
        assert_unchanged(server.read(), replace_value(cancel, "requestId", forwarded["id"]))


def main() -> None:
    build, schemas = map(Path, sys.argv[1:])
    examples = Examples(schemas / MODERN_REVISION / "examples")
    with open_harness(build.resolve(), schemas) as harness:
        for mode in MODES:
            for check in [check_exchanges, check_discover, check_listen, check_notifications]:
                check(harness, examples, mode)
        print(f"{len(examples.files)} examples pass through unchanged in {len(MODES)} modes")

        for revision in harness.revisions:
            for scenario in MODERN_SCENARIOS if revision == MODERN_REVISION else LEGACY_SCENARIOS:
                with harness.open_scenario():
                    scenario(harness, revision)
        revisions = ", ".join(harness.revisions)
        print(f"{harness.validated_count} messages from the broker validate against {revisions}")


main()
