// Usage: node talk.js BASE_URL MODEL. For each API, it runs a tool loop and then a second turn, and prints what it saw.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, name] = process.argv.slice(2);
const settings = { baseURL, apiKey: "unused" };
const openai = createOpenAI(settings);
const seen = [];
for (const model of [openai(name), openai.chat(name), createAnthropic(settings)(name)]) {
  const ports = [];
  const tide = tool({
    inputSchema: z.object({ port: z.string(), notes: z.record(z.string(), z.string()).optional() }),
    execute: ({ port }) => (ports.push(port), "4 m"),
  });
  const messages = [{ role: "user", content: "The tides?" }];
  const first = streamText({ model, messages, tools: { tide }, stopWhen: stepCountIs(2) });
  const texts = [await first.text];
  messages.push(...(await first.response).messages, { role: "user", content: "Thanks." });
  texts.push((await generateText({ model, messages, tools: { tide } })).text);
  seen.push({ ports, texts });
}
console.log(JSON.stringify(seen));
