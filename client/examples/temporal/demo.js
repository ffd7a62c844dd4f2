// Runs the workflow on a temporary Temporal server and broker, and checks that no session leaks.
// `temporal`, `mcpool` and `mcpoold` must be on PATH.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, readdirSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { fileURLToPath } from "node:url";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, Connection } from "@temporalio/client";

import { approve, isWaiting, planAndAct } from "./workflows.js";

const TENANTS = ["acme", "globex"];
const WAIT_TIMEOUT_MS = 120_000;

/** @type {import("node:child_process").ChildProcess[]} */
const children = [];

/**
 * @param {string} command
 * @param {...string} args
 * @returns {import("node:child_process").ChildProcess}
 */
function startChild(command, ...args) {
  const stderr = command === "mcpoold" ? "ignore" : "inherit"; // the broker writes its whole log to stderr

  children.push(spawn(command, args, { stdio: ["ignore", "ignore", stderr, "pipe"] }));
  return children.at(-1);
}

/** @returns {Promise<void>} */
async function stopChildren() {
  for (const child of children.reverse()) {
    if (child.kill()) await once(child, "exit");
  }
}

/**
 * @template T
 * @param {string} description
 * @param {() => T | Promise<T>} attempt
 * @returns {Promise<T>} the first truthy result
 */
async function waitUntil(description, attempt) {
  for (const deadline = Date.now() + WAIT_TIMEOUT_MS; Date.now() < deadline; await sleep(100)) {
    const result = await attempt();
    if (result) return result;
  }
  throw new Error(`timed out after ${WAIT_TIMEOUT_MS} ms waiting until ${description}`);
}

/** @returns {Promise<string>} the address of a new Temporal server on loopback */
async function startTemporal() {
  const placeholder = createServer().listen(0, "127.0.0.1");
  await once(placeholder, "listening");
  const { address, port } = placeholder.address();
  await once(placeholder.close(), "close");

  startChild(
    "temporal",
    "server",
    "start-dev",
    "--headless",
    "--log-level=never",
    `--ip=${address}`,
    `--port=${port}`,
  );
  return `${address}:${port}`;
}

/**
 * @param {number} parent
 * @returns {number[]}
 */
function listChildPids(parent) {
  const tasks = `/proc/${parent}/task`;
  const lists = readdirSync(tasks).map((task) => readFileSync(`${tasks}/${task}/children`, "utf8"));

  return lists.join(" ").split(" ").filter(Boolean).map(Number);
}

/**
 * @param {Client} client
 * @param {string} tenant
 * @returns {Promise<import("@temporalio/client").WorkflowHandle>} a run that waits for approval
 */
async function startRun(client, tenant) {
  const options = { taskQueue: tenant, workflowId: `${tenant}-${crypto.randomUUID()}`, args: [tenant] };
  const run = await client.workflow.start(planAndAct, options);

  // A query fails if the worker has not started yet.
  await waitUntil(`${tenant} waits for approval`, () => run.query(isWaiting).catch(() => false));
  return run;
}

/**
 * @param {string} socket
 * @returns {Promise<void>}
 */
async function runDemo(socket) {
  process.env.MCPOOL_SOCKET = socket;
  const broker = startChild("mcpoold", "--socket", socket, "--ready-fd", "3");
  const [readyMessage] = await once(broker.stdio[3], "data");
  assert.equal(String(readyMessage), "\n", `the broker did not start: ${readyMessage}`);

  // The broker has one child for each session, which lives as long as any process of that session.
  const countSessions = () => listChildPids(broker.pid).length;

  const address = await startTemporal();
  const connection = await waitUntil("Temporal accepts connections", () =>
    Connection.connect({ address }).catch(() => null),
  );
  const client = new Client({ connection });
  const script = fileURLToPath(new URL("worker.js", import.meta.url));
  const workers = TENANTS.map((tenant) => startChild(process.execPath, script, address, tenant));

  const runs = await Promise.all(TENANTS.map((tenant) => startRun(client, tenant)));
  console.log(`Two runs wait for approval. Sessions: ${countSessions()}`);
  assert.equal(countSessions(), 2);

  await Promise.all(runs.map((run) => run.signal(approve)));
  for (const [i, tenant] of TENANTS.entries()) {
    const history = await runs[i].result();
    console.log(`History in the server of ${tenant}: ${history.join(", ")}`);
    assert.deepEqual(
      history,
      ["observe", "plan", "act"].map((step) => `${tenant}: ${step}`),
    );
  }
  await waitUntil("both sessions have closed", () => countSessions() === 0);
  console.log(`Both runs have ended. Sessions: ${countSessions()}`);

  await startRun(client, TENANTS[0]);
  console.log(`A third run waits for approval. Sessions: ${countSessions()}`);
  assert.equal(countSessions(), 1);

  workers[0].kill("SIGKILL");
  await waitUntil("the dead worker's session has closed", () => countSessions() === 0);
  console.log(`Its worker was killed. Sessions: ${countSessions()}`);
  await connection.close();
}

const directory = mkdtempSync(`${tmpdir()}/mcpool-temporal-`);
try {
  await runDemo(`${directory}/socket`);
} finally {
  await stopChildren();
  rmSync(directory, { recursive: true });
}
