"""Runs a broker between scripted hosts and servers, which validate each message that they receive."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from jsonschema import validators
from jsonschema.exceptions import best_match

MODERN_REVISION = "2026-07-28"
META_PREFIX = "io.modelcontextprotocol/"
MODERN_PARAMS = {
    "_meta": {f"{META_PREFIX}protocolVersion": MODERN_REVISION, f"{META_PREFIX}clientCapabilities": {}}
}
CALL_PARAMS = {"name": "tool", "arguments": {}}
TIMEOUT_SECONDS = 30

JsonObject = dict[str, Any]


class Peer:
    """A scripted host or server. `sender` is the broker's role towards it: "Client" or "Server"."""

    kill: Callable[[], None]  # kills the shim; set for hosts only

    def __init__(self, harness: "Harness", connection: socket.socket, revision: str, sender: str) -> None:
        connection.settimeout(TIMEOUT_SECONDS)
        self.harness, self.connection, self.revision, self.sender = harness, connection, revision, sender
        self.lines = connection.makefile("r", encoding="utf-8")
        self.request_id: object = None

    def close(self) -> None:
        self.lines.close()
        self.connection.close()

    def write(self, line: str) -> None:
        self.connection.sendall(f"{line}\n".encode())

    def read(self) -> str:
        return self.lines.readline().removesuffix("\n")

    def send(self, **members: object) -> None:
        self.write(json.dumps({"jsonrpc": "2.0", **members}))

    def expect(self, method: str) -> JsonObject:
        message: JsonObject = json.loads(self.read())
        assert message.get("method") == method, f"expected {method}, got {message}"
        kind = "Request" if "id" in message else "Notification"
        self.harness.validate(self.revision, message, f"JSONRPC{kind}", self.sender + kind)
        return message

    def serve(self, method: str, result: JsonObject) -> None:
        self.send(id=self.expect(method)["id"], result=result)

    def expect_result(self, definition: str) -> None:
        message: JsonObject = json.loads(self.read())
        assert "result" in message, f"expected a {definition}, got {message}"
        self.harness.validate(self.revision, message, "JSONRPCResponse")
        self.harness.validate(self.revision, message["result"], definition)

    def expect_error(self, code: int) -> None:
        message: JsonObject = json.loads(self.read())
        assert message.get("error", {}).get("code") == code, f"expected error {code}, got {message}"
        self.harness.validate(self.revision, message, "JSONRPCMessage")

    def expect_eof(self) -> None:
        assert (line := self.read()) == "", f"expected EOF, got {line}"


class Harness:
    def __init__(self, build: Path, directory: Path, schemas: Path) -> None:
        self.build, self.directory = build, directory
        self.schemas = {
            path.parent.name: json.loads(path.read_text()) for path in schemas.glob("*/schema.json")
        }
        self.revisions = sorted(self.schemas)
        self.validated_count = self.scenario_count = 0

    def validate(self, revision: str, value: object, *definitions: str) -> None:
        schema = self.schemas[revision]
        section = "$defs" if "$defs" in schema else "definitions"
        for definition in definitions:
            validator = validators.validator_for(schema)({**schema, "$ref": f"#/{section}/{definition}"})
            if error := best_match(validator.iter_errors(value)):
                sys.exit(f"not a {definition} of {revision}: {json.dumps(value)}\n{error.message}")
        self.validated_count += isinstance(value, dict) and "jsonrpc" in value

    @contextmanager
    def open_scenario(self) -> Iterator[None]:
        """Each scenario has its own server command, so scenarios share no pool or cache."""
        self.scenario_count += 1
        self.cleanup = ExitStack()
        with self.cleanup:
            self.listener = self.cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self.listener.bind(str(self.directory / f"server-{self.scenario_count}"))
            self.listener.listen()
            self.listener.settimeout(TIMEOUT_SECONDS)
            yield

    def start_host(self, revision: str, *options: str) -> Peer:
        host_end, shim_end = socket.socketpair()
        server_command = [self.build / "tests" / "fixtures" / "scripted_server", self.listener.getsockname()]
        command: list[str | Path] = [
            self.build / "mcpool",
            "run",
            "--socket",
            self.directory / "socket",
            *options,
            "--",
            *server_command,
        ]
        environment = {**os.environ, "MCPOOL_BROKER_TIMEOUT": "20s"}
        with shim_end:
            shim = self.cleanup.enter_context(
                subprocess.Popen(command, stdin=shim_end.fileno(), stdout=shim_end.fileno(), env=environment)
            )
        self.cleanup.callback(shim.kill)
        host = self.register_peer(Peer(self, host_end, revision, "Server"))
        host.kill = shim.kill
        return host

    def accept_server(self, revision: str) -> Peer:
        return self.register_peer(Peer(self, self.listener.accept()[0], revision, "Client"))

    def register_peer(self, peer: Peer) -> Peer:
        self.cleanup.callback(peer.close)
        return peer


@contextmanager
def open_harness(build: Path, schemas: Path) -> Iterator[Harness]:
    with tempfile.TemporaryDirectory(prefix="mcpool-schema-") as name:
        directory = Path(name)
        ready_read_fd, ready_write_fd = os.pipe()
        command: list[str | Path] = [
            build / "mcpoold",
            "--socket",
            directory / "socket",
            "--ready-fd",
            str(ready_write_fd),
        ]
        with subprocess.Popen(command, pass_fds=[ready_write_fd], stderr=subprocess.DEVNULL) as broker:
            try:
                os.close(ready_write_fd)
                with open(ready_read_fd) as ready_pipe:
                    assert (text := ready_pipe.read()) == "\n", f"the broker did not start: {text}"
                yield Harness(build, directory, schemas)
            finally:
                broker.terminate()
