// Usage: node adk.mjs ROUNDS mcpool run OPTION... -- SERVER...
// Times Google ADK's tool calls to SERVER, directly and through mcpool, and prints both medians in
// nanoseconds.

import assert from "node:assert/strict";
import { createRequire } from "node:module";

const require = createRequire(new URL("../tests/", import.meta.url));
const { MCPToolset } = require("@google/adk");

const BROKERED_CALLS_PER_ROUND = 10;

/** @param {string[]} commandLine */
async function findEchoTool([command, ...args]) {
  const toolset = new MCPToolset({ type: "StdioConnectionParams", serverParams: { command, args } });
  return (await toolset.getTools()).find((tool) => tool.name === "echo");
}

/**
 * @param {import("@google/adk").BaseTool} tool
 * @param {number[]} times
 */
async function timeCall(tool, times) {
  const message = `call ${times.length}`;
  const start = process.hrtime.bigint();
  const result = await tool.runAsync({ args: { message }, toolContext: {} });
  times.push(Number(process.hrtime.bigint() - start));
  assert.equal(result.content[0].text, `Echo: ${message}`);
}

/** @param {number[]} values */
function computeMedian(values) {
  return values.toSorted((a, b) => a - b)[(values.length - 1) >> 1];
}

const [rounds, ...shim] = process.argv.slice(2);
const direct = await findEchoTool(shim.slice(shim.indexOf("--") + 1));
const brokered = await findEchoTool(shim);
const directTimes = [];
const brokeredTimes = [];

for (let round = 0; round < Number(rounds); round++) {
  await timeCall(direct, directTimes);
  for (let call = 0; call < BROKERED_CALLS_PER_ROUND; call++) await timeCall(brokered, brokeredTimes);
}
console.log(computeMedian(directTimes), computeMedian(brokeredTimes));
