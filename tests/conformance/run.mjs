// Runs the official conformance suite on server.mjs, directly and through BUILD/mcpoold, and writes the
// checks and the output of each run to BUILD/conformance.
// Usage: node run.mjs BUILD
import { spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

const resolveRelative = (path) => fileURLToPath(new URL(path, import.meta.url));
const SUITE_DIRECTORY = resolveRelative("../node_modules/@modelcontextprotocol/conformance");
const SERVER_SCRIPT = resolveRelative("server.mjs");

// Legacy sessions are private, as by default. The modern scenarios expect a call to reach a listen that
// another request opened, which requires a shared server. `alsoRequired` are not scored, but test the
// listener itself.
const REVISIONS = [
  { revision: "2025-11-25", mode: "private", alsoRequired: ["server-session-lifecycle"] },
  {
    revision: "2026-07-28",
    mode: "shared",
    alsoRequired: ["http-header-validation", "http-custom-header-server-validation"],
  },
];

const children = [];

function startChild(command, args, stdio) {
  const child = spawn(command, args, { stdio: ["ignore", ...stdio] });

  children.push(child);
  return child;
}

// Starts a server that prints its address, and appends its output to the file `log`.
function startListening(command, args, log) {
  const child = startChild(command, args, ["pipe", "pipe"]);

  return new Promise((onListening, onFailure) => {
    for (const input of [child.stdout, child.stderr]) {
      createInterface({ input }).on("line", (line) => {
        fs.appendFileSync(log, `${line}\n`);
        const url = /listening on (http:\S+)/.exec(line)?.[1];
        if (url) onListening({ child, url });
      });
    }
    child.on("error", onFailure);
    child.on("close", () => onFailure(new Error(`${command} has exited:\n${fs.readFileSync(log, "utf8")}`)));
  });
}

function readScoredScenarios(revision) {
  const requirements = fs.readFileSync(join(SUITE_DIRECTORY, "requirements", `${revision}.yaml`), "utf8");
  const section = /^server:\n((?:[ #].*\n|\n)*)/m.exec(requirements)[1];

  return [...section.matchAll(/^ +- (\S+)/gm)].map((match) => match[1]);
}

function readFailures(directory, scenario) {
  const scenarioDirectory = fs
    .readdirSync(directory)
    .find((name) => new RegExp(`^server-${scenario}-\\d{4}-`).test(name));

  if (!scenarioDirectory) return [`${scenario}: did not run`];
  return JSON.parse(fs.readFileSync(join(directory, scenarioDirectory, "checks.json"), "utf8"))
    .filter((check) => check.status === "FAILURE")
    .map((check) => `${scenario}: ${check.id}: ${check.errorMessage}`);
}

// Prints the score, and returns true if there is no failure.
async function runSuite({ label, url, revision, alsoRequired, results }) {
  const directory = join(results, `${revision}-${label.replaceAll(/\W+/g, "-")}`);

  fs.mkdirSync(directory);
  const log = fs.openSync(join(directory, "output.txt"), "w");
  const args = [
    join(SUITE_DIRECTORY, "dist/index.js"),
    "server",
    "--url",
    url,
    "--requirements",
    revision,
    "-o",
    directory,
  ];
  const [status] = await once(startChild(process.execPath, args, [log, log]), "close");

  const scored = readScoredScenarios(revision);
  const passed = scored.filter((scenario) => readFailures(directory, scenario).length === 0);
  const failures = [...scored, ...alsoRequired].flatMap((scenario) => readFailures(directory, scenario));

  if (status !== 0) failures.push(`the suite exited with ${status}; see ${directory}`);
  console.log([`${revision}  ${passed.length}/${scored.length}  ${label}`, ...failures].join("\n    "));
  return failures.length === 0;
}

function writeConfig(path, upstream) {
  const servers = REVISIONS.flatMap(({ mode }) => [
    [`stdio-${mode}`, { command: process.execPath, args: [SERVER_SCRIPT], pool: { mode } }],
    [`http-${mode}`, { url: upstream, pool: { mode } }],
  ]);

  fs.writeFileSync(path, JSON.stringify({ mcpServers: Object.fromEntries(servers) }));
}

async function runAllRevisions(build, temporaryDirectory) {
  const results = join(build, "conformance");
  const config = join(temporaryDirectory, "config.json");

  fs.rmSync(results, { recursive: true, force: true });
  fs.mkdirSync(results);
  const fixture = await startListening(
    process.execPath,
    [SERVER_SCRIPT, "--http"],
    join(results, "server.log"),
  );
  writeConfig(config, fixture.url);
  const flags = [
    "--socket",
    join(temporaryDirectory, "socket"),
    "--config",
    config,
    "--listen",
    "127.0.0.1:0",
    "--no-auth",
  ];
  const broker = await startListening(join(build, "mcpoold"), flags, join(results, "mcpoold.log"));

  // One revision at a time: some modern scenarios have a 500 ms timeout, and the legacy ones keep starting
  // servers.
  const outcomes = [];
  for (const { mode, ...rest } of REVISIONS) {
    const scores = [
      { label: "direct", url: fixture.url, alsoRequired: [] },
      { label: "listener, stdio upstream", url: `${broker.url}/mcp/stdio-${mode}` },
      { label: "listener, HTTP upstream", url: `${broker.url}/mcp/http-${mode}` },
    ].map((variant) => runSuite({ ...rest, ...variant, results }));
    outcomes.push(...(await Promise.all(scores)));
  }

  broker.child.kill();
  const status = broker.child.exitCode ?? broker.child.signalCode ?? (await once(broker.child, "exit"))[0];
  if (status !== 0) console.log(`mcpoold exited with ${status}; see ${results}/mcpoold.log`);
  return status === 0 && outcomes.every(Boolean);
}

const temporaryDirectory = fs.mkdtempSync(join(tmpdir(), "mcpool-conformance-"));
try {
  process.exitCode = (await runAllRevisions(resolve(process.argv[2]), temporaryDirectory)) ? 0 : 1;
} finally {
  for (const child of children) child.kill();
  fs.rmSync(temporaryDirectory, { recursive: true, force: true });
}
