// The server that the conformance suite is run on, in both eras. It serves stdio, or with --http a free port
// on loopback, whose URL it prints.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import * as sdk from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { contentHandlers, findByName } from "./content.mjs";
import { inputSchemas, stateCodec, tools } from "./tools.mjs";

const capabilities = {
  tools: { listChanged: true },
  prompts: { listChanged: true },
  resources: { subscribe: true },
  logging: {},
  completions: {},
};

function makeServer(notifier) {
  const server = new sdk.Server(
    { name: "conformance", version: "1" },
    { capabilities, requestState: { verify: stateCodec.verify } },
  );
  const notify = notifier ?? {
    toolsChanged: () => server.sendToolListChanged(),
    promptsChanged: () => server.sendPromptListChanged(),
  };

  for (const [method, handler] of Object.entries(contentHandlers)) server.setRequestHandler(method, handler);
  server.setRequestHandler("tools/list", () => ({
    tools: Object.keys(tools).map((name) => ({
      name,
      description: name,
      inputSchema: inputSchemas[name] ?? { type: "object" },
    })),
  }));
  server.setRequestHandler("tools/call", ({ params }, { mcpReq }) =>
    findByName(tools, params.name)(params.arguments, mcpReq, notify),
  );
  return server;
}

// The SDK's own handler serves legacy clients without sessions, and so cannot send them requests.
const sessions = new Map();

async function serveLegacy(request) {
  const id = request.headers.get("mcp-session-id");

  if (id) return sessions.get(id)?.handleRequest(request) ?? new Response(null, { status: 404 });

  const transport = new sdk.WebStandardStreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (opened) => sessions.set(opened, transport),
    onsessionclosed: (closed) => sessions.delete(closed),
  });
  await makeServer().connect(transport);
  return transport.handleRequest(request);
}

function serveHttp() {
  const modern = sdk.createMcpHandler(() => makeServer(modern.notify), { legacy: "reject" });
  const fetch = async (request) =>
    sdk.hostHeaderValidationResponse(request, sdk.localhostAllowedHostnames()) ??
    sdk.originValidationResponse(request, sdk.localhostAllowedOrigins()) ??
    ((await sdk.isLegacyRequest(request)) ? serveLegacy(request) : modern.fetch(request));
  const http = createServer(toNodeHandler({ fetch }));

  http.listen(0, "127.0.0.1", () => console.log(`listening on http://127.0.0.1:${http.address().port}`));
}

if (process.argv.includes("--http")) serveHttp();
else serveStdio(() => makeServer());
