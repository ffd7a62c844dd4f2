// Helpers for the SDK clients. sdk_clients.c sets MCPOOL, MCPOOL_SOCKET, MCPOOL_BROKER_TIMEOUT and
// BROKER_PID, and starts them in an empty directory.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, readFileSync, readdirSync } from "node:fs";
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

const { MCPOOL, MCPOOL_SOCKET, MCPOOL_BROKER_TIMEOUT, BROKER_PID } = process.env;
const MODES = ["private", "reuse", "shared", "serial"];
const WAIT_TIMEOUT_MS = 30_000;

export function getOfficialServer(name, ...args) {
  const script = import.meta.resolve(`@modelcontextprotocol/server-${name}/dist/index.js`);

  return { command: process.execPath, args: [fileURLToPath(script), ...args] };
}

export function getFixtureServer(name) {
  return { command: process.execPath, args: [fileURLToPath(import.meta.resolve(`../servers/${name}.js`))] };
}

export function wrapWithShim(server, ...options) {
  const args = ["run", "--socket", MCPOOL_SOCKET, ...options, "--", server.command, ...server.args];

  return { ...server, command: MCPOOL, args };
}

export async function waitUntil(description, condition) {
  const deadline = performance.now() + WAIT_TIMEOUT_MS;

  while (!(await condition())) {
    assert.ok(
      performance.now() < deadline,
      `timed out after ${WAIT_TIMEOUT_MS} ms waiting until ${description}`,
    );
    await sleep(10);
  }
}

// Returns "" if the process has exited.
function readProcFile(pid, file) {
  try {
    return readFileSync(`/proc/${pid}/${file}`, "utf8");
  } catch (error) {
    if (error.code !== "ENOENT" && error.code !== "ESRCH") throw error;
    return "";
  }
}

function getParentPid(pid) {
  return /^PPid:\s+(\d+)/m.exec(readProcFile(pid, "status"))?.[1];
}

// The broker's children are keepers, and their children are servers.
export function listPooledServers() {
  return readdirSync("/proc").filter(
    (pid) => /^\d+$/.test(pid) && getParentPid(getParentPid(pid)) === BROKER_PID,
  );
}

// A shim that runs its server without the broker would pass any comparison.
function waitForLease(pid) {
  const readLeases = () => JSON.parse(execFileSync(MCPOOL, ["status", "--json"])).leases;

  return waitUntil(`shim ${pid} has a lease`, () => readLeases().some((lease) => lease.owner_pid === pid));
}

// Runs a scenario directly and in each mode, each time in its own directory, and compares the transcripts.
// `runScenario(connect, directory, mode)` returns a transcript. `connect(server, open)` calls `open` with the
// command to start, which returns a connected client.
export async function assertTranscriptsMatchDirect(runScenario, ...options) {
  async function recordTranscript(mode) {
    const directory = resolve(mode);
    const connect = async (parameters, open) => {
      const server = { ...parameters, env: { ...parameters.env, MCPOOL_BROKER_TIMEOUT } };

      if (mode === "direct") return open(server);
      const client = await open(wrapWithShim(server, "--mode", mode, ...options));
      await waitForLease(client.transport.pid);
      return client;
    };

    mkdirSync(directory);
    const transcript = await runScenario(connect, directory, mode).catch((cause) => {
      throw new Error(`the scenario failed in mode ${mode}`, { cause });
    });
    return JSON.parse(JSON.stringify(transcript).replaceAll(directory, "DIRECTORY"));
  }

  const [direct, ...others] = await Promise.all(["direct", ...MODES].map(recordTranscript));
  MODES.forEach((mode, i) => assert.deepEqual({ [mode]: others[i] }, { [mode]: direct }));
}

// Returns an array that collects the params of each `method` notification. The SDKs' own callbacks miss
// progress that arrives in the same read as the response.
export function recordNotifications(client, method) {
  const received = [];
  const deliver = client.transport.onmessage;

  client.transport.onmessage = (message, extra) => {
    if (message.method === method) received.push(message.params ?? {});
    deliver(message, extra);
  };
  return received;
}

export function callTool(client, name, args = {}) {
  return client.callTool({ name, arguments: args });
}

export function getText(result) {
  return result.content.map((block) => block.text ?? "").join("\n");
}

export function captureError(promise) {
  return promise.then(
    (result) => assert.fail(`expected an error, got ${JSON.stringify(result)}`),
    ({ code, message, data }) => ({ code, message, data }),
  );
}

export const SAMPLING_RESULT = {
  role: "assistant",
  model: "test",
  content: { type: "text", text: "a sampled reply" },
};
export const ELICITATION_RESULT = { action: "accept", content: { name: "an elicited name" } };
