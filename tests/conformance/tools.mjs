// The tools that the conformance suite calls. Each gets its arguments, the request's context and the server's
// notifier.
import { randomBytes } from "node:crypto";
import { setTimeout as delay } from "node:timers/promises";
import {
  CLIENT_CAPABILITIES_META_KEY,
  createRequestStateCodec,
  inputRequired,
  MissingRequiredClientCapabilityError,
} from "@modelcontextprotocol/server";
import { image, makeElicitation, makeObjectSchema, makeResourceBlock, makeTextBlock } from "./content.mjs";

const WAV_BASE64 = "UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQIAAACAgA==";
const STEP_MS = 50;

// The key is random per process, so a retry that reaches another process fails.
export const stateCodec = createRequestStateCodec({ key: randomBytes(32) });

const makeResult = (...content) => ({ content });
const makeTextResult = (value) => makeResult(makeTextBlock(value));
const getClientCapabilities = (request) => request.envelope?.[CLIENT_CAPABILITIES_META_KEY] ?? {};
const makeSamplingParams = (prompt) => ({
  messages: [{ role: "user", content: makeTextBlock(prompt) }],
  maxTokens: 100,
});
const makeTitledOptions = (...titles) =>
  titles.map((title, index) => ({ const: `value${index + 1}`, title }));

const nameRequest = makeElicitation("What is your name?", "name");
const makeSamplingRequest = (prompt) => inputRequired.createMessage(makeSamplingParams(prompt));
const rootsRequest = inputRequired.listRoots();
const confirm = { confirm: makeElicitation("Please confirm", "ok", "boolean") };

// Returns a tool that repeats `inputRequests` until each has a response.
function makeInputRequiredTool(inputRequests, { withState = false } = {}) {
  return async (_, request) => {
    const hasAllResponses = Object.keys(inputRequests).every((key) => request.inputResponses?.[key]);

    if (hasAllResponses && (!withState || request.requestState())) {
      return makeTextResult(`${withState ? "state-ok" : "Hello"}: ${JSON.stringify(request.inputResponses)}`);
    }
    return inputRequired({ inputRequests, ...(withState && { requestState: await stateCodec.mint({}) }) });
  };
}

async function requestInputInTwoRounds(_, request) {
  const round = request.requestState()?.round ?? 0;
  const rounds = [
    { step1: makeElicitation("Step 1: What is your name?", "name") },
    { step2: makeElicitation("Step 2: What is your favorite color?", "color") },
  ];

  if (round === rounds.length) return makeTextResult("Both rounds are answered.");
  return inputRequired({
    inputRequests: rounds[round],
    requestState: await stateCodec.mint({ round: round + 1 }),
  });
}

function requestSupportedInputs(input, request) {
  const { sampling: canSample, elicitation: canElicit } = getClientCapabilities(request);

  return makeInputRequiredTool({
    ...(canSample && { greeting: makeSamplingRequest("Greet") }),
    ...(canElicit && { name: nameRequest }),
  })(input, request);
}

async function elicit(request, message, requestedSchema) {
  const { action, content } = await request.send({
    method: "elicitation/create",
    params: { message, requestedSchema },
  });

  return makeTextResult(`Elicitation completed: action=${action}, content=${JSON.stringify(content)}`);
}

async function runSteps(values, step) {
  for (const value of values) {
    await step(value);
    await delay(STEP_MS);
  }
  return makeTextResult("done");
}

const logInSteps = (_, request) =>
  runSteps(["Tool execution started", "Tool processing data", "Tool execution completed"], (line) =>
    request.log("info", line),
  );

function reportProgress(_, request) {
  const progressToken = request._meta?.progressToken;

  return runSteps([0, 50, 100], (progress) =>
    progressToken === undefined
      ? undefined
      : request.notify({ method: "notifications/progress", params: { progressToken, progress, total: 100 } }),
  );
}

const defaults = {
  name: { type: "string", default: "John Doe" },
  age: { type: "integer", default: 30 },
  score: { type: "number", default: 95.5 },
  status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
  verified: { type: "boolean", default: true },
};

const untitled = { type: "string", enum: ["option1", "option2", "option3"] };
const enums = {
  untitledSingle: untitled,
  titledSingle: { type: "string", oneOf: makeTitledOptions("First Option", "Second Option", "Third Option") },
  legacyEnum: {
    type: "string",
    enum: ["opt1", "opt2", "opt3"],
    enumNames: ["Option One", "Option Two", "Option Three"],
  },
  untitledMulti: { type: "array", items: untitled },
  titledMulti: {
    type: "array",
    items: { anyOf: makeTitledOptions("First Choice", "Second Choice", "Third Choice") },
  },
};

export const inputSchemas = {
  test_sampling: makeObjectSchema({ prompt: { type: "string" } }),
  test_elicitation: makeObjectSchema({ message: { type: "string" } }),
  test_header_param: makeObjectSchema({ region: { type: "string", "x-mcp-header": "Region" } }),
};

export const tools = {
  test_simple_text: () => makeTextResult("This is a simple text response for testing."),
  test_image_content: () => makeResult(image),
  test_audio_content: () => makeResult({ type: "audio", data: WAV_BASE64, mimeType: "audio/wav" }),
  test_embedded_resource: () =>
    makeResult(
      makeResourceBlock("test://embedded-resource", "text/plain", "This is an embedded resource content."),
    ),
  test_multiple_content_types: () =>
    makeResult(
      makeTextBlock("Multiple content types test:"),
      image,
      makeResourceBlock("test://mixed-content-resource", "application/json", '{"test":"data","value":123}'),
    ),
  test_error_handling: () => ({
    ...makeTextResult("This tool intentionally returns an error for testing"),
    isError: true,
  }),
  test_tool_with_logging: logInSteps,
  test_logging_tool: logInSteps,
  test_tool_with_progress: reportProgress,
  test_header_param: ({ region }) => makeTextResult(region),

  test_sampling: async ({ prompt }, request) => {
    const { content } = await request.send({
      method: "sampling/createMessage",
      params: makeSamplingParams(prompt),
    });

    return makeTextResult(`LLM response: ${content.text}`);
  },
  test_elicitation: ({ message }, request) =>
    elicit(request, message, makeObjectSchema({ username: { type: "string" }, email: { type: "string" } })),
  test_elicitation_sep1034_defaults: (_, request) =>
    elicit(request, "Review", { type: "object", properties: defaults }),
  test_elicitation_sep1330_enums: (_, request) =>
    elicit(request, "Choose", { type: "object", properties: enums }),

  test_missing_capability: (_, request) => {
    if (getClientCapabilities(request).sampling) return makeTextResult("The client can sample.");
    throw new MissingRequiredClientCapabilityError({ requiredCapabilities: { sampling: {} } });
  },
  test_trigger_tool_change: (_, request, notifier) => runSteps([1], () => notifier.toolsChanged()),
  test_trigger_prompt_change: (_, request, notifier) => runSteps([1], () => notifier.promptsChanged()),

  test_streaming_elicitation: makeInputRequiredTool({ user_name: nameRequest }),
  test_input_required_result_elicitation: makeInputRequiredTool({ user_name: nameRequest }),
  test_input_required_result_sampling: makeInputRequiredTool({
    capital_question: makeSamplingRequest("What is the capital of France?"),
  }),
  test_input_required_result_list_roots: makeInputRequiredTool({ client_roots: rootsRequest }),
  test_input_required_result_request_state: makeInputRequiredTool(confirm, { withState: true }),
  test_input_required_result_tampered_state: makeInputRequiredTool(confirm, { withState: true }),
  test_input_required_result_multiple_inputs: makeInputRequiredTool(
    {
      user_name: nameRequest,
      greeting: makeSamplingRequest("Generate a greeting"),
      client_roots: rootsRequest,
    },
    { withState: true },
  ),
  test_input_required_result_multi_round: requestInputInTwoRounds,
  test_input_required_result_capabilities: requestSupportedInputs,
};
