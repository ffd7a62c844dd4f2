// A server on the TypeScript SDK 2.x that supports only revision 2026-07-28.

import { writeFileSync } from "node:fs";

import { McpServer, inputRequired } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const NAME_FORM = { type: "object", properties: { name: { type: "string" } } };

function makeTextResult(text) {
  return { content: [{ type: "text", text }] };
}

function reportProgress(request, progress) {
  const params = { progressToken: request._meta.progressToken, progress };

  return request.notify({ method: "notifications/progress", params });
}

async function countWithProgress({ to }, { mcpReq }) {
  for (let step = 1; step <= to; step++) await reportProgress(mcpReq, step);
  return makeTextResult(`counted to ${to}`);
}

// Two rounds of input requests. The first round's responses are carried in the request state.
function requestInputs(_arguments, { mcpReq }) {
  const responses = mcpReq.inputResponses ?? {};

  if (responses.sample)
    return makeTextResult(JSON.stringify({ ...JSON.parse(mcpReq.requestState()), ...responses }));
  if (responses.form) {
    const messages = [{ role: "user", content: { type: "text", text: "hello" } }];
    const sample = inputRequired.createMessage({ messages, maxTokens: 10 });

    return inputRequired({ inputRequests: { sample }, requestState: JSON.stringify(responses) });
  }
  const form = inputRequired.elicit({ message: "Who is it?", requestedSchema: NAME_FORM });
  return inputRequired({ inputRequests: { form, roots: inputRequired.listRoots() } });
}

// Runs until it is cancelled, and writes the reason to `file`.
async function waitForCancel({ file }, { mcpReq }) {
  const { signal } = mcpReq;

  signal.addEventListener("abort", () => writeFileSync(file, String(signal.reason)));
  await reportProgress(mcpReq, 0);
  return new Promise(() => {});
}

function createServer() {
  const capabilities = { tools: { listChanged: true }, resources: { subscribe: true } };
  const server = new McpServer(
    { name: "modern", version: "1" },
    { capabilities, instructions: "For tests." },
  );
  const registerTool = (name, shape, handler) =>
    server.registerTool(name, { inputSchema: z.object(shape) }, handler);

  server.registerResource("note", "test://note", {}, (uri) => ({
    contents: [{ uri: uri.href, text: "note" }],
  }));
  registerTool("echo", { message: z.string() }, ({ message }) => makeTextResult(`Echo: ${message}`));
  registerTool("get_pid", {}, () => makeTextResult(String(process.pid)));
  registerTool("count", { to: z.number() }, countWithProgress);
  registerTool("request_inputs", {}, requestInputs);
  registerTool("wait_for_cancel", { file: z.string() }, waitForCancel);
  registerTool("update_resource", { uri: z.string() }, async ({ uri }) => {
    await server.server.sendResourceUpdated({ uri });
    return makeTextResult("updated");
  });
  registerTool("add_tool", {}, () => {
    registerTool("added", {}, () => makeTextResult("added"));
    return makeTextResult("added a tool");
  });
  return server;
}

serveStdio(createServer, { legacy: "reject" });
