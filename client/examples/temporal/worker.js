// Usage: node worker.js TEMPORAL_ADDRESS TASK_QUEUE

import { fileURLToPath } from "node:url";

import { DefaultLogger, NativeConnection, Runtime, Worker } from "@temporalio/worker";

import * as activities from "./activities.js";

const [address, taskQueue] = process.argv.slice(2);

Runtime.install({ logger: new DefaultLogger("ERROR") });
const worker = await Worker.create({
  connection: await NativeConnection.connect({ address }),
  taskQueue,
  workflowsPath: fileURLToPath(new URL("workflows.js", import.meta.url)),
  activities,
});
await worker.run();
