// Each activity opens a new connection. The scope, which is the run id, selects the session of that run.

import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport, getDefaultEnvironment } from "@modelcontextprotocol/sdk/client/stdio.js";
import { McpError } from "@modelcontextprotocol/sdk/types.js";
import { ApplicationFailure, activityInfo, cancellationSignal } from "@temporalio/activity";

const SERVER = fileURLToPath(
  import.meta.resolve("@modelcontextprotocol/server-sequential-thinking/dist/index.js"),
);
const SCOPE_LOST = -31003;

/** @returns {string} */
function getScope() {
  return activityInfo().workflowExecution.runId;
}

/**
 * @param {string} tenant
 * @returns {StdioClientTransport}
 */
function createTransport(tenant) {
  const poolOptions = ["--tenant", tenant, "--scope", getScope(), "--scope-owner", String(process.pid)];

  return new StdioClientTransport({
    command: "mcpool",
    args: ["run", ...poolOptions, "--", process.execPath, SERVER],
    env: { ...getDefaultEnvironment(), MCPOOL_SOCKET: process.env.MCPOOL_SOCKET },
    stderr: "ignore", // available from `mcpool logs`
  });
}

/**
 * Adds a thought, on a branch named after it, to the history that the server keeps in memory.
 *
 * @param {string} tenant
 * @param {string} thought
 * @returns {Promise<string[]>} every branch that the server has recorded
 */
export async function addThought(tenant, thought) {
  const client = new Client({ name: "temporal-example", version: "1.0.0" });
  const step = { thoughtNumber: 1, totalThoughts: 1, nextThoughtNeeded: true, branchFromThought: 1 };
  const call = { name: "sequentialthinking", arguments: { ...step, thought, branchId: thought } };

  try {
    await client.connect(createTransport(tenant));
    const result = await client.callTool(call, undefined, { signal: cancellationSignal() });
    return result.structuredContent.branches;
  } catch (error) {
    // A retry would get an empty session and continue without the lost state.
    if (error instanceof McpError && error.code === SCOPE_LOST) {
      throw ApplicationFailure.nonRetryable(error.message, "ScopeLost");
    }
    throw error;
  } finally {
    await client.close();
  }
}

/** @returns {Promise<void>} */
export async function endSession() {
  await promisify(execFile)("mcpool", ["end", getScope()]);
}
