// A server on the official TypeScript SDK. What its tools do is appended to the file that it is given.
const { appendFileSync } = require("node:fs");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");
const { z } = require("zod");

const server = new McpServer({ name: "shop", version: "1" }, { capabilities: { tasks: { requests: { tools: { call: {} } } } } });

function add(name, definition, result) {
  server.registerTool(name, definition, () => {
    appendFileSync(process.argv[2], `${name}\n`);
    return result;
  });
}

add("plain", {}, { content: [{ type: "text", text: "done" }] });
add("misshapen", {}, { content: "done" });
add("unfit", { outputSchema: { id: z.number() } }, { content: [], structuredContent: { id: "one" } });
add("unstructured", { outputSchema: { id: z.number() } }, { content: [] });

server.connect(new StdioServerTransport());
