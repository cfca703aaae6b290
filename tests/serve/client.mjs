// Drives a gateway with one of the TypeScript SDK's clients, and prints what it saw.
// Its argument is JSON: {modules, sdk: "1" | "2", mode, runs, and either url and token, or command, args and cwd}.
import { createRequire } from "node:module";

const job = JSON.parse(process.argv[2]);
const load = createRequire(`${job.modules}/`);
const isOld = job.sdk === "1";
const sdk = isOld
  ? Object.assign({}, ...["client/index", "client/stdio", "client/streamableHttp", "types"].map((part) =>
      load(`@modelcontextprotocol/sdk/${part}.js`)))
  : { ...load("@modelcontextprotocol/client"), ...load("@modelcontextprotocol/client/stdio") };

const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: job.mode } };
const client = new sdk.Client({ name: "test", version: "1" }, options);
const seen = { questions: [] };
client.setRequestHandler(isOld ? sdk.ElicitRequestSchema : "elicitation/create", ({ params }) => {
  seen.questions.push(params.message);
  return { action: "accept", content: params.requestedSchema.properties.name ? { name: "Ann" } : { approve: true } };
});
const call = (name, args = {}) => client.callTool({ name, arguments: args });

await client.connect(job.url
  ? new sdk.StreamableHTTPClientTransport(new URL(job.url), { requestInit: { headers: { Authorization: `Bearer ${job.token}` } } })
  : new sdk.StdioClientTransport({ command: job.command, args: job.args, cwd: job.cwd, env: process.env }));
seen.version = client.getNegotiatedProtocolVersion?.();
seen.tools = (await client.listTools()).tools.map((tool) => tool.name);
seen.points = (await call("points")).structuredContent;
seen.picture = (await call("picture")).content[0].type;
seen.failure = (await call("fail")).content[0].text;
seen.answers = (await call("up__ask", { questions: [job.form] })).content[0].text;
seen.approved = (await call("append", { path: job.runs })).content[0].text;
seen.prompt = (await client.getPrompt({ name: "greet", arguments: { name: "Al" } })).messages[0].content.text;
await client.close();
console.log(JSON.stringify(seen));
