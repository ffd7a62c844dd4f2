// Google's ADK opens a new connection for each list and each call.
// Usage: node google_adk.js reuse|spares

import assert from "node:assert/strict";

import { MCPToolset } from "@google/adk";

import { getOfficialServer, wrapWithShim, listPooledServers, waitUntil } from "./support.js";

const CALL_COUNT = 20;

// Returns a function that adds a thought, and returns the number of thoughts that the server process has
// received.
async function createThoughtTool(...options) {
  const serverParams = {
    ...wrapWithShim(getOfficialServer("sequential-thinking"), ...options),
    stderr: "ignore",
  };
  const [tool] = await new MCPToolset({ type: "StdioConnectionParams", serverParams }).getTools();
  const args = { thought: "hm", thoughtNumber: 1, totalThoughts: 1, nextThoughtNeeded: false };

  return async () => (await tool.runAsync({ args, toolContext: {} })).structuredContent.thoughtHistoryLength;
}

async function checkReuse() {
  const addThought = await createThoughtTool("--mode", "reuse");
  const servers = listPooledServers();

  assert.equal(servers.length, 1);
  for (let i = 1; i <= CALL_COUNT; i++) assert.equal(await addThought(), i, "a call went to another process");
  assert.deepEqual(listPooledServers(), servers);
}

async function checkSpares() {
  const addThought = await createThoughtTool("--spares", "1");
  const usedPids = new Set();
  let spare;

  const isOnlyNewSpareRunning = () => {
    const servers = listPooledServers();

    [spare] = servers;
    return servers.length === 1 && !usedPids.has(spare);
  };

  for (let i = 1; i <= CALL_COUNT; i++) {
    await waitUntil("the last call's process has exited and a spare has replaced it", isOnlyNewSpareRunning);
    usedPids.add(spare);
    assert.equal(await addThought(), 1, "a call saw an earlier call's state");
  }
  await waitUntil("the last spare has been replaced", isOnlyNewSpareRunning);
}

await { reuse: checkReuse, spares: checkSpares }[process.argv[2]]();
