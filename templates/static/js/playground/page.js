// The playground's conversation. It lives in this page alone, and ends with it.

import { fromTemplate } from "../format.js";
import { Reply } from "./reply.js";
import { streamTurn } from "./stream.js";

const form = document.getElementById("playground");
const turns = document.getElementById("turns");
const { message, send, stop, clear, compare, system, model, dev_key, max_tokens } = form.elements;
let history = [];
let running = null;

async function takeTurn(question, signal) {
  const asked = [...history, { role: "user", content: question }];
  const messages = system.value.trim() ? [{ role: "system", content: system.value }, ...asked] : asked;
  const turn = { dev_key: dev_key.value, model: model.value, max_tokens: max_tokens.value, messages };
  const item = turns.appendChild(fromTemplate("turn"));
  item.querySelector(".question").textContent = question;
  const replies = item.querySelector(".replies");

  const cached = new Reply("With the key's skills", replies);
  const uncached = compare.checked && new Reply("No cache", replies);
  await fill(cached, turn, signal);
  if (!item.isConnected) return; // a new conversation has begun
  if (cached.done || cached.text) history = [...asked, { role: "assistant", content: cached.text }];
  else message.value ||= question;
  if (!uncached) return;
  if (!cached.done) return uncached.element.remove();
  // One after the other: on one engine, two at once would slow each other.
  await fill(uncached, { ...turn, cache: false }, signal);
  cached.compareWith(uncached);
}

async function fill(reply, turn, signal) {
  const csrfToken = form.elements.csrfmiddlewaretoken.value;
  turns.scrollTop = turns.scrollHeight;
  try {
    for await (const event of streamTurn(form.dataset.chat, csrfToken, turn, signal)) {
      const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      reply.take(event);
      if (following) turns.scrollTop = turns.scrollHeight;
    }
  } catch {
    reply.take({ type: "error", message: signal.aborted ? "Stopped." : "The connection to control was lost." });
  }
  reply.close();
}

function setRunning(controller) {
  running = controller;
  send.hidden = Boolean(controller);
  stop.hidden = !controller;
}

function showSkills() {
  document.getElementById("skills").textContent = dev_key.selectedOptions[0].dataset.skills;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = message.value.trim();
  if (running || !question) return;
  message.value = "";
  message.focus();
  setRunning(new AbortController());
  await takeTurn(question, running.signal);
  setRunning(null);
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

stop.addEventListener("click", () => {
  running.abort();
  message.focus();
});

clear.addEventListener("click", () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
});

dev_key.addEventListener("change", showSkills);
showSkills();
