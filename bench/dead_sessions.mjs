// Makes a new connection and one call every 20 ms to a server whose DELETE takes 50 ms, and counts the
// sessions that the server still holds for disconnected clients.
// Usage: node dead_sessions.mjs BUILD_DIRECTORY
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

const CALL_COUNT = 300;
const INTERVAL_MS = 20;
const DELETE_MS = 50;
const COLD_CALL_COUNT = 5;
const MAX_DEAD_SESSIONS = 3;
const TIMER_OVERSHOOT_MS = 1;
const NO_GC_PAUSE = "--min-semi-space-size=64"; // one pause of 10 ms in the server would add a session

const build = resolve(process.argv[2]);
const directory = mkdtempSync(join(tmpdir(), "mcpool-dead-"));
const options = { cwd: directory, env: { ...process.env, MCPOOL_SOCKET: join(directory, "socket") } };

/** @returns {Promise<number>} */
async function findFreePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

/** @param {string} name */
async function waitForFile(name) {
  for (let elapsedMs = 0; !existsSync(join(directory, name)); elapsedMs += 10) {
    if (elapsedMs > 10_000) throw new Error(`timed out waiting for file ${name}`);
    await sleep(10);
  }
}

/** @param {number} port */
async function makeCalls(port) {
  const call = ["call", "session", "--url", `http://127.0.0.1:${port}/mcp`];

  // The delay counts from the end of each call, so that a late call is not followed by a burst. The first
  // calls are slow, so the full interval follows them.
  for (let i = 0, minDuration = INTERVAL_MS; i < CALL_COUNT; i++) {
    const start = performance.now();
    await promisify(execFile)(join(build, "mcpool"), call, options);
    minDuration = Math.min(minDuration, performance.now() - start);
    await sleep(
      i < COLD_CALL_COUNT ? INTERVAL_MS : Math.max(INTERVAL_MS - minDuration - TIMER_OVERSHOOT_MS, 0),
    );
  }
}

/**
 * A session counts as dead from its only call, shortly before its client disconnects, to the end of its DELETE.
 * @param {string} log
 * @returns {{ peak: number, remaining: number }}
 */
function countDeadSessions(log) {
  let dead = 0;
  let peak = 0;

  for (const line of log.split("\n")) {
    dead += line.startsWith("ran ") - line.startsWith("deleted ");
    peak = Math.max(peak, dead);
  }
  return { peak, remaining: log.match(/^opened /gm).length - (log.match(/^deleted /gm)?.length ?? 0) };
}

const port = await findFreePort();
const mock = fileURLToPath(new URL("../tests/fixtures/http_mock.mjs", import.meta.url));
const children = [
  spawn(join(build, "mcpoold"), [], { ...options, stdio: "ignore" }),
  spawn(process.execPath, [NO_GC_PAUSE, mock, port, "--delete-delay", DELETE_MS], {
    ...options,
    stdio: "inherit",
  }),
];
const exits = children.map((child) => once(child, "exit"));

try {
  await waitForFile("socket");
  await waitForFile(`${port}.log`);
  const start = performance.now();
  await makeCalls(port);
  const meanInterval = ((performance.now() - start) / CALL_COUNT).toFixed(1);
  await sleep(1000);

  const { peak, remaining } = countDeadSessions(readFileSync(join(directory, `${port}.log`), "utf8"));
  console.log(`${CALL_COUNT} connections, one every ${meanInterval} ms`);
  console.log(
    `dead sessions: at most ${peak} (target ${MAX_DEAD_SESSIONS}), and ${remaining} a second later`,
  );
  process.exitCode = peak <= MAX_DEAD_SESSIONS && remaining === 0 ? 0 : 1;
} finally {
  children.forEach((child) => child.kill());
  await Promise.all(exits);
  rmSync(directory, { recursive: true });
}
