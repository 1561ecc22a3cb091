// Follows the recipe, which defines `model`. Runs a tool loop and a second turn.
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [api, baseURL, question, followUp] = process.argv.slice(2);
const chosen = api === "chat" ? model : createOpenAI({ baseURL, apiKey: "key" })("chat");
const tools = {
  door_code: tool({
    inputSchema: z.object({ door: z.string() }),
    execute: async ({ door }) => `The ${door} door opens with 4711.`,
  }),
};

const messages = [{ role: "user", content: question }];
const first = streamText({ model: chosen, tools, messages, stopWhen: stepCountIs(5) });
console.log(await first.text);
messages.push(...(await first.response).messages, { role: "user", content: followUp });
const second = await generateText({ model: chosen, tools, messages });
console.log(second.text, JSON.stringify(second.request.body));
