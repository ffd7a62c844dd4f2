// An agent of the OpenAI Agents SDK, with a scripted model, calls a tool on a server of each era.

import assert from "node:assert/strict";

import { Agent, MCPServerStdio, Runner } from "@openai/agents";
import { ScriptedModel, assistantMessage, functionCall, modelResponse } from "@openai/agents/testing";

import { getFixtureServer, getOfficialServer, wrapWithShim, listPooledServers } from "./support.js";

async function runAgent(command) {
  const server = new MCPServerStdio({ name: "tools", clientSessionTimeoutSeconds: 60, ...command });
  const model = new ScriptedModel([
    modelResponse([functionCall("echo", { message: "hello" }, { callId: "1" })]),
    modelResponse([assistantMessage("done")]),
  ]);

  await server.connect();
  const agent = new Agent({ name: "agent", model, mcpServers: [server] });
  const { newItems } = await new Runner({ tracingDisabled: true }).run(agent, "Say hello.");
  const output = newItems.find((item) => item.type === "tool_call_output_item").output;
  const servers = listPooledServers();

  await server.close();
  assert.match(JSON.stringify(output), /Echo: hello/);
  return { servers, transcript: { tools: model.calls[0].request.tools, output } };
}

let previousServers = [];
for (const server of [getOfficialServer("everything"), getFixtureServer("modern")]) {
  const direct = await runAgent(server);
  const first = await runAgent(wrapWithShim(server, "--mode", "reuse"));
  const second = await runAgent(wrapWithShim(server, "--mode", "reuse"));

  assert.deepEqual(first.transcript, direct.transcript);
  assert.deepEqual(second.transcript, direct.transcript);
  assert.equal(first.servers.length, previousServers.length + 1);
  assert.deepEqual(second.servers, first.servers, "the second run started a process");
  previousServers = second.servers;
}
