"""Scenarios in which the broker generates messages. The peers validate each one."""

import socket

from harness import CALL_PARAMS, META_PREFIX, MODERN_PARAMS, MODERN_REVISION, Harness, JsonObject, Peer

IMPLEMENTATION_INFO = {"name": "schema-check", "version": "1"}
TOOLS = {"tools": [{"name": "tool", "inputSchema": {"type": "object"}}]}
SERVER_CAPABILITIES = {"tools": {"listChanged": True}, "resources": {"subscribe": True}, "logging": {}}
ELICITATION_PARAMS = {"message": "Who is it?", "requestedSchema": {"type": "object", "properties": {}}}


def serve_initialize(server: Peer, revision: str, capabilities: JsonObject = SERVER_CAPABILITIES) -> None:
    server.serve(
        "initialize",
        {"protocolVersion": revision, "capabilities": capabilities, "serverInfo": IMPLEMENTATION_INFO},
    )


def send_initialize(host: Peer, **capabilities: JsonObject) -> None:
    params = {
        "protocolVersion": host.revision,
        "capabilities": capabilities,
        "clientInfo": IMPLEMENTATION_INFO,
    }
    host.send(id=0, method="initialize", params=params)


def connect_peers(
    harness: Harness, revision: str, *options: str, **capabilities: JsonObject
) -> tuple[Peer, Peer]:
    host = harness.start_host(revision, *options)
    if revision == MODERN_REVISION:
        host.send(id=0, method="tools/call", params={**CALL_PARAMS, **MODERN_PARAMS})
        server = harness.accept_server(revision)
        server.serve("tools/call", {"resultType": "complete", "content": []})
        host.expect_result("CallToolResult")
        return host, server

    send_initialize(host, **capabilities)
    server = harness.accept_server(revision)
    serve_initialize(server, revision)
    host.expect_result("InitializeResult")
    host.send(method="notifications/initialized")
    server.expect("notifications/initialized")
    return host, server


def start_call(host: Peer, request_id: int) -> None:
    host.send(
        id=request_id,
        method="tools/call",
        params={**CALL_PARAMS, **(MODERN_PARAMS if host.revision == MODERN_REVISION else {})},
    )


def check_timeout_and_crash(harness: Harness, revision: str) -> None:
    host, server = connect_peers(harness, revision, "--call-timeout", "1s")
    start_call(host, 1)
    server.expect("tools/call")
    host.expect_error(-31005)
    server.expect("notifications/cancelled")
    start_call(host, 2)
    server.expect("tools/call")
    server.close()
    host.expect_error(-31002)


def check_full_pool(harness: Harness, revision: str) -> None:
    options = ["--mode", "reuse", "--max", "1"]
    connect_peers(harness, revision, *options)
    host = harness.start_host(revision, *options, "--wait-timeout", "10ms")
    if revision == MODERN_REVISION:
        start_call(host, 1)
    else:
        send_initialize(host)
    host.expect_error(-31004)


def check_invalid_messages(harness: Harness, revision: str) -> None:
    host, _ = connect_peers(harness, revision, "--mode", "reuse")
    host.send(id=1, method="ping", params=0)
    host.expect_error(-32600)
    # Before this revision an error had to have an id, so a parse error could not be valid.
    if revision >= "2025-11-25":
        host.write("{")
        host.expect_error(-32700)


def check_park_and_unpark(harness: Harness, revision: str) -> None:
    host, server = connect_peers(harness, revision, "--park-after", "500ms")
    host.send(id=1, method="logging/setLevel", params={"level": "error"})
    host.send(id=2, method="tools/list")
    server.serve("logging/setLevel", {})
    server.serve("tools/list", TOOLS)
    host.expect_result("EmptyResult")
    host.expect_result("ListToolsResult")
    server.expect_eof()

    host.send(id=3, method="ping")
    host.expect_result("EmptyResult")
    host.send(id=4, method="tools/list")
    host.expect_result("ListToolsResult")

    start_call(host, 5)
    server = harness.accept_server(revision)
    serve_initialize(server, revision)
    server.expect("notifications/initialized")
    server.serve("logging/setLevel", {})
    server.serve("tools/list", {"tools": []})
    host.expect("notifications/tools/list_changed")


def check_roots_and_ping(harness: Harness, revision: str) -> None:
    host = harness.start_host(revision, "--mode", "shared")
    send_initialize(host, roots={})
    server = harness.accept_server(revision)
    serve_initialize(server, revision)
    host.expect_result("InitializeResult")
    host.send(method="notifications/initialized")
    host.serve("roots/list", {"roots": [{"uri": "file:///project"}]})
    start_call(host, 1)
    server.expect("notifications/initialized")
    server.expect("tools/call")
    server.send(id=1, method="roots/list")
    server.expect_result("ListRootsResult")
    server.send(id=2, method="ping")
    server.expect_result("EmptyResult")


def check_shared_client_kill(harness: Harness, revision: str) -> None:
    host, server = connect_peers(harness, revision, "--mode", "shared", elicitation={})
    start_call(host, 1)
    server.expect("tools/call")
    server.send(id=1, method="elicitation/create", params=ELICITATION_PARAMS)
    host.expect("elicitation/create")
    host.kill()
    server.expect_error(-31011)
    server.expect("notifications/cancelled")


def check_shared_subscription(harness: Harness, revision: str) -> None:
    first, server = connect_peers(harness, revision, "--mode", "shared")
    first.send(id=1, method="resources/subscribe", params={"uri": "test://note"})
    server.serve("resources/subscribe", {})
    first.expect_result("EmptyResult")

    second = harness.start_host(revision, "--mode", "shared")
    send_initialize(second)
    second.expect_result("InitializeResult")
    second.send(method="notifications/initialized")
    second.send(id=1, method="resources/unsubscribe", params={"uri": "test://note"})
    second.expect_result("EmptyResult")
    first.kill()
    server.expect("resources/unsubscribe")


def check_legacy_server_probe(harness: Harness, revision: str) -> None:
    host = harness.start_host(revision, "--mode", "reuse")
    host.send(id=1, method="server/discover", params=MODERN_PARAMS)
    probe = harness.accept_server(revision)
    probe.expect("server/discover")
    probe.close()
    host.expect_error(-32601)


def check_eof_during_listen(harness: Harness, revision: str) -> None:
    host, server = connect_peers(harness, revision, "--mode", "shared")
    host.send(id=1, method="subscriptions/listen", params={"notifications": {}, **MODERN_PARAMS})
    tag = {f"{META_PREFIX}subscriptionId": server.expect("subscriptions/listen")["id"]}
    server.send(method="notifications/subscriptions/acknowledged", params={"notifications": {}, "_meta": tag})
    host.expect("notifications/subscriptions/acknowledged")
    host.connection.shutdown(socket.SHUT_WR)
    host.expect_result("SubscriptionsListenResult")
    server.expect("notifications/cancelled")


COMMON_SCENARIOS = [check_timeout_and_crash, check_full_pool, check_invalid_messages]
LEGACY_SCENARIOS = [
    *COMMON_SCENARIOS,
    check_park_and_unpark,
    check_roots_and_ping,
    check_shared_client_kill,
    check_shared_subscription,
]
MODERN_SCENARIOS = [*COMMON_SCENARIOS, check_legacy_server_probe, check_eof_during_listen]
