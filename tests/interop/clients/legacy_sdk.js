// The TypeScript SDK 1.x against an official server, directly and in each mode.
// Usage: node legacy_sdk.js everything|filesystem|memory

import assert from "node:assert/strict";
import { mkdirSync } from "node:fs";
import { pathToFileURL } from "node:url";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import {
  CreateMessageRequestSchema,
  ElicitRequestSchema,
  ListRootsRequestSchema,
} from "@modelcontextprotocol/sdk/types.js";

import {
  ELICITATION_RESULT,
  SAMPLING_RESULT,
  assertTranscriptsMatchDirect,
  callTool,
  captureError,
  getOfficialServer,
  getText,
  waitUntil,
  recordNotifications,
} from "./support.js";

// `host.root` is the client's root, and `host.serverRequests` collects the params of the server's requests.
function createClientOpener(host) {
  const capabilities = { roots: { listChanged: true }, sampling: {}, elicitation: {} };
  const createHandler = (result) => (request) => {
    host.serverRequests.push(request.params);
    return result;
  };

  return async (server) => {
    const client = new Client({ name: "interop", version: "1" }, { capabilities });

    client.setRequestHandler(ListRootsRequestSchema, () => ({
      roots: [{ uri: pathToFileURL(host.root).href }],
    }));
    client.setRequestHandler(CreateMessageRequestSchema, createHandler(SAMPLING_RESULT));
    client.setRequestHandler(ElicitRequestSchema, createHandler(ELICITATION_RESULT));
    await client.connect(new StdioClientTransport({ ...server, stderr: "ignore" }));
    return client;
  };
}

async function describeServer(client) {
  return {
    server: client.getServerVersion(),
    capabilities: client.getServerCapabilities(),
    instructions: client.getInstructions(),
    ping: await client.ping(),
    tools: await client.listTools(),
  };
}

async function runEverythingScenario(connect, directory) {
  const host = { root: directory, serverRequests: [] };
  const client = await connect(getOfficialServer("everything"), createClientOpener(host));
  const progress = recordNotifications(client, "notifications/progress");
  const longCall = { name: "trigger-long-running-operation", arguments: { duration: 0.1, steps: 4 } };
  const prompt = { type: "ref/prompt", name: "completable-prompt" };
  const transcript = {
    description: await describeServer(client),
    prompts: await client.listPrompts(),
    resources: await client.listResources(),
    templates: await client.listResourceTemplates(),
    level: await client.setLoggingLevel("error"),
    echo: await callTool(client, "echo", { message: 'é "\u2028\n\\ 🙂'.repeat(20_000) }),
    image: await callTool(client, "get-tiny-image"),
    structured: await callTool(client, "get-structured-content", { location: "Chicago" }),
    environment: JSON.parse(getText(await callTool(client, "get-env"))),
    badArguments: await callTool(client, "get-sum", { a: "one" }),
    unknownPrompt: await captureError(client.getPrompt({ name: "absent" })),
    prompt: await client.getPrompt({ name: "args-prompt", arguments: { city: "Oslo" } }),
    completion: await client.complete({ ref: prompt, argument: { name: "department", value: "E" } }),
    document: await client.readResource({ uri: "demo://resource/static/document/architecture.md" }),
    longCall: await client.callTool(longCall, undefined, { onprogress() {} }),
    roots: await callTool(client, "get-roots-list"),
    sampling: await callTool(client, "trigger-sampling-request", { prompt: "hello" }),
    elicitation: await callTool(client, "trigger-elicitation-request"),
    serverRequests: host.serverRequests,
    progress,
  };

  await client.close();
  assert.deepEqual(
    progress.map((step) => step.progress),
    [1, 2, 3, 4],
  );
  assert.ok(getText(transcript.roots).includes(directory));
  assert.ok(getText(transcript.sampling).includes(SAMPLING_RESULT.content.text));
  assert.ok(getText(transcript.elicitation).includes(ELICITATION_RESULT.content.name));
  return transcript;
}

async function runFilesystemScenario(connect, directory) {
  const [first, second] = [`${directory}/first`, `${directory}/second`];
  const host = { root: first, serverRequests: [] };
  const path = `${first}/note.txt`;

  [first, second].forEach((root) => mkdirSync(root));
  const client = await connect(getOfficialServer("filesystem"), createClientOpener(host));
  const isRootApplied = async () =>
    getText(await callTool(client, "list_allowed_directories")).includes(host.root);

  await waitUntil("the first root applies", isRootApplied);
  const transcript = {
    description: await describeServer(client),
    write: await callTool(client, "write_file", { path, content: "one\r\ntwo\n" }),
    edit: await callTool(client, "edit_file", { path, edits: [{ oldText: "two", newText: "three" }] }),
    read: await callTool(client, "read_text_file", { path }),
    list: await callTool(client, "list_directory", { path: first }),
    outside: await callTool(client, "list_directory", { path: second }),
  };

  host.root = second;
  await client.sendRootsListChanged();
  await waitUntil("the second root applies", isRootApplied);
  transcript.formerRoot = await callTool(client, "read_text_file", { path });

  await client.close();
  assert.equal(getText(transcript.read), "one\nthree\n");
  assert.ok(transcript.outside.isError && transcript.formerRoot.isError);
  return transcript;
}

async function runMemoryScenario(connect, directory) {
  const server = { ...getOfficialServer("memory"), env: { MEMORY_FILE_PATH: `${directory}/graph.jsonl` } };
  const client = await connect(server, createClientOpener({ root: directory, serverRequests: [] }));
  const entities = ["pump", "valve", "pipe"].map((name) => ({
    name,
    entityType: "part",
    observations: [name],
  }));
  const relations = [{ from: "pump", to: "valve", relationType: "feeds" }];
  const transcript = {
    description: await describeServer(client),
    entities: await callTool(client, "create_entities", { entities }),
    relations: await callTool(client, "create_relations", { relations }),
    absent: await callTool(client, "add_observations", {
      observations: [{ entityName: "tank", contents: ["x"] }],
    }),
    deletion: await callTool(client, "delete_entities", { entityNames: ["pipe"] }),
    search: await callTool(client, "search_nodes", { query: "valve" }),
    graph: await callTool(client, "read_graph"),
  };

  await client.close();
  assert.deepEqual(transcript.graph.structuredContent, { entities: entities.slice(0, 2), relations });
  return transcript;
}

const scenarios = {
  everything: runEverythingScenario,
  filesystem: runFilesystemScenario,
  memory: runMemoryScenario,
};

await assertTranscriptsMatchDirect(scenarios[process.argv[2]]);
