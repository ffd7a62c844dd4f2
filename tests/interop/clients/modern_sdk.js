// The TypeScript SDK 2.x against a server of revision 2026-07-28, directly and in each mode.

import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";

import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

import {
  ELICITATION_RESULT,
  SAMPLING_RESULT,
  assertTranscriptsMatchDirect,
  callTool,
  captureError,
  getFixtureServer,
  getText,
  waitUntil,
  recordNotifications,
} from "./support.js";

const ROOT = "file:///project";

async function openClient(server) {
  const capabilities = { roots: {}, sampling: {}, elicitation: {} };
  const client = new Client(
    { name: "interop", version: "1" },
    { capabilities, versionNegotiation: { mode: "auto" } },
  );

  client.setRequestHandler("roots/list", () => ({ roots: [{ uri: ROOT }] }));
  client.setRequestHandler("sampling/createMessage", () => SAMPLING_RESULT);
  client.setRequestHandler("elicitation/create", () => ELICITATION_RESULT);
  await client.connect(new StdioClientTransport(server));
  assert.equal(client.getProtocolEra(), "modern");
  return client;
}

async function checkProgress(client) {
  const steps = recordNotifications(client, "notifications/progress");
  const result = await client.callTool({ name: "count", arguments: { to: 3 } }, { onprogress() {} });

  assert.deepEqual(
    steps.map((step) => step.progress),
    [1, 2, 3],
  );
  return { result, steps: [...steps] };
}

async function checkRoundTrips(client) {
  const result = await callTool(client, "request_inputs");

  for (const expected of [ROOT, SAMPLING_RESULT.content.text, ELICITATION_RESULT.content.name])
    assert.ok(getText(result).includes(expected));
  return result;
}

async function checkListen(client) {
  const updates = recordNotifications(client, "notifications/resources/updated");
  const changes = recordNotifications(client, "notifications/tools/list_changed");
  const subscription = await client.listen({
    toolsListChanged: true,
    resourceSubscriptions: ["test://note"],
  });

  await callTool(client, "update_resource", { uri: "test://other" });
  await callTool(client, "update_resource", { uri: "test://note" });
  await callTool(client, "add_tool");
  await waitUntil("both notifications have arrived", () => updates.length > 0 && changes.length > 0);
  await subscription.close();
  await callTool(client, "update_resource", { uri: "test://note" });
  const { tools } = await client.listTools();

  assert.deepEqual(
    updates.map((update) => update.uri),
    ["test://note"],
  );
  assert.equal(tools.at(-1).name, "added");
  return { granted: subscription.honoredFilter, closed: await subscription.closed, updates, changes, tools };
}

async function checkCancellation(client, file, mode) {
  const controller = new AbortController();
  const options = { signal: controller.signal, onprogress: () => controller.abort("test abort") };
  const serverPid = getText(await callTool(client, "get_pid"));
  const failure = await captureError(
    client.callTool({ name: "wait_for_cancel", arguments: { file } }, options),
  );

  // Serial mode ends a cancelled call that does not finish by closing its process.
  if (mode === "serial") await waitUntil("the server has exited", () => !existsSync(`/proc/${serverPid}`));
  else
    await waitUntil(
      "the server has received the cancellation",
      () => existsSync(file) && readFileSync(file, "utf8") === "test abort",
    );
  return { failure, next: await callTool(client, "echo", { message: "still here" }) };
}

async function runScenario(connect, directory, mode) {
  const client = await connect(getFixtureServer("modern"), openClient);
  const transcript = {
    probe: client.getDiscoverResult(),
    tools: await client.listTools(),
    resource: await client.readResource({ uri: "test://note" }),
    absent: await captureError(client.readResource({ uri: "test://absent" })),
    progress: await checkProgress(client),
    discover: await client.discover(),
    roundTrips: await checkRoundTrips(client),
    listen: await checkListen(client),
    cancel: await checkCancellation(client, `${directory}/cancelled`, mode),
  };

  await client.close();
  return transcript;
}

// Serial mode defers a cancellation until the drain timeout.
await assertTranscriptsMatchDirect(runScenario, "--drain-timeout", "300ms");
