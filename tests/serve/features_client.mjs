// Prints all that one of the TypeScript SDK's clients gets from a server on stdio, apart from calls of tools.
// Its argument is JSON: {modules, sdk: "1" | "2", mode, command, args, cwd, values, linkTool}.
import { createRequire } from "node:module";

const job = JSON.parse(process.argv[2]);
const load = createRequire(`${job.modules}/`);
const sdk = job.sdk === "1"
  ? { ...load("@modelcontextprotocol/sdk/client/index.js"), ...load("@modelcontextprotocol/sdk/client/stdio.js") }
  : { ...load("@modelcontextprotocol/client"), ...load("@modelcontextprotocol/client/stdio") };

const client = new sdk.Client({ name: "test", version: "1" }, { versionNegotiation: { mode: job.mode } });
const launch = { command: job.command, args: job.args, cwd: job.cwd, env: process.env, stderr: "ignore" };
await client.connect(new sdk.StdioClientTransport(launch));

const seen = { instructions: client.getInstructions(), reads: [], messages: [], completions: [] };
seen.resources = (await client.listResources()).resources;
seen.templates = (await client.listResourceTemplates()).resourceTemplates;
seen.prompts = (await client.listPrompts()).prompts;
const tool = (await client.listTools()).tools.find((each) => each.name.endsWith(job.linkTool));
seen.links = (await client.callTool({ name: tool.name, arguments: {} })).content.filter((block) => block.uri);
const filled = seen.templates.map((each) => ({ uri: each.uriTemplate.replace(/\{\w+\}/, "1") }));
for (const { uri } of [...seen.resources, ...filled, ...seen.links]) {
  seen.reads.push((await client.readResource({ uri })).contents);
}
for (const { name, arguments: fields = [] } of seen.prompts) {
  const values = Object.fromEntries(fields.map((field) => [field.name, job.values[field.name] ?? "1"]));
  seen.messages.push((await client.getPrompt({ name, arguments: values })).messages);
  for (const field of fields) {
    const request = { ref: { type: "ref/prompt", name }, argument: { name: field.name, value: "" }, context: { arguments: values } };
    seen.completions.push((await client.complete(request)).completion);
  }
}
for (const { uriTemplate } of seen.templates) {
  const argument = { name: uriTemplate.match(/\{(\w+)\}/)[1], value: "1" };
  seen.completions.push((await client.complete({ ref: { type: "ref/resource", uri: uriTemplate }, argument })).completion);
}
await client.close();
console.log(JSON.stringify(seen));
