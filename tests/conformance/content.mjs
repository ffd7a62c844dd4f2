// The prompts, resources and completions that the conformance suite requires of a server.
import {
  inputRequired,
  ProtocolError,
  INVALID_PARAMS,
  ResourceNotFoundError,
} from "@modelcontextprotocol/server";

const PNG_BASE64 =
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==";

export const makeTextBlock = (value) => ({ type: "text", text: value });
export const image = { type: "image", data: PNG_BASE64, mimeType: "image/png" };
export const makeResourceBlock = (uri, mimeType, value) => ({
  type: "resource",
  resource: { uri, mimeType, text: value },
});
export const makeObjectSchema = (properties) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
});
export const makeElicitation = (message, field, type = "string") =>
  inputRequired.elicit({ message, requestedSchema: makeObjectSchema({ [field]: { type } }) });

const makePromptResult = (...contents) => ({
  messages: contents.map((content) => ({ role: "user", content })),
});

const prompts = {
  test_simple_prompt: { get: () => makePromptResult(makeTextBlock("This is a simple prompt for testing.")) },
  test_prompt_with_arguments: {
    argumentNames: ["arg1", "arg2"],
    get: ({ arg1, arg2 }) =>
      makePromptResult(makeTextBlock(`Prompt with arguments: arg1='${arg1}', arg2='${arg2}'`)),
  },
  test_prompt_with_embedded_resource: {
    argumentNames: ["resourceUri"],
    get: ({ resourceUri }) =>
      makePromptResult(
        makeResourceBlock(resourceUri, "text/plain", "Embedded resource content for testing."),
        makeTextBlock("Please process the embedded resource above."),
      ),
  },
  test_prompt_with_image: {
    get: () => makePromptResult(image, makeTextBlock("Please analyze the image above.")),
  },
  test_input_required_result_prompt: {
    get: (_, { inputResponses }) =>
      inputResponses?.user_context
        ? makePromptResult(makeTextBlock(`Context: ${inputResponses.user_context.content?.context}`))
        : inputRequired({
            inputRequests: {
              user_context: makeElicitation("What context should the prompt use?", "context"),
            },
          }),
  },
};

const resources = {
  "test://static-text": { mimeType: "text/plain", text: "This is the content of the static text resource." },
  "test://static-binary": { mimeType: "image/png", blob: PNG_BASE64 },
  "test://watched-resource": { mimeType: "text/plain", text: "It never changes." },
};

function readResource(uri) {
  const id = /^test:\/\/template\/([^/]+)\/data$/.exec(uri)?.[1];
  const data = { id, templateTest: true, data: `Data for ID: ${id}` };
  const content = id ? { mimeType: "application/json", text: JSON.stringify(data) } : resources[uri];

  if (!content) throw new ResourceNotFoundError(uri);
  return { contents: [{ uri, ...content }] };
}

export function findByName(table, name) {
  if (!Object.hasOwn(table, name)) throw new ProtocolError(INVALID_PARAMS, `Unknown name: ${name}`);
  return table[name];
}

export const contentHandlers = {
  "prompts/list": () => ({
    prompts: Object.entries(prompts).map(([name, { argumentNames = [] }]) => ({
      name,
      description: name,
      arguments: argumentNames.map((argument) => ({ name: argument, required: true })),
    })),
  }),
  "prompts/get": ({ params }, { mcpReq }) => findByName(prompts, params.name).get(params.arguments, mcpReq),
  "resources/list": () => ({
    resources: Object.keys(resources).map((uri) => ({ uri, name: uri, description: uri })),
  }),
  "resources/templates/list": () => ({
    resourceTemplates: [{ uriTemplate: "test://template/{id}/data", name: "template" }],
  }),
  "resources/read": ({ params }) => readResource(params.uri),
  "resources/subscribe": () => ({}),
  "resources/unsubscribe": () => ({}),
  "completion/complete": () => ({ completion: { values: [], total: 0, hasMore: false } }),
};
