// One reply on the page: its text as it comes, then what the cache did for it.

import { count, fromTemplate, show } from "../format.js";

const CLEARLY_SOONER = 1.2;
const LOGGED_AFTER_MS = 2500; // until then, the request has no page

export class Reply {
  text = "";
  done = null; // its counts and times, once it has ended well

  constructor(title, parent) {
    this.element = parent.appendChild(fromTemplate("reply"));
    this.#part("h3").textContent = title;
  }

  take(event) {
    if (event.type === "text") {
      this.#part(event.reasoning ? ".reasoning" : ".text").append(event.text);
      if (!event.reasoning) this.text += event.text;
    } else if (event.type === "done") {
      this.#finish(event);
    } else {
      this.#reveal(".notice").textContent = event.message;
    }
  }

  close() {
    this.element.ariaBusy = "false";
  }

  compareWith(other) {
    if (!this.done?.cached_tokens || !other.done?.ttft_ms || !this.done.ttft_ms) return;
    const ratio = other.done.ttft_ms / this.done.ttft_ms;
    if (ratio >= CLEARLY_SOONER) this.#reveal(".gain").textContent = `${ratio.toFixed(1)}× sooner`;
  }

  #finish(done) {
    this.done = done;
    const { cached_tokens: cached, prompt_tokens: prompt, ttft_ms: ttft } = done;
    show(this.#reveal("footer"), {
      cached: cached === null ? "Reuse not reported" : count(cached),
      prompt: cached === null ? "" : `of ${count(prompt)} tokens cached`,
      ttft: ttft === null ? "–" : `${count(Math.round(ttft))} ms`,
    });
    this.#part("meter").value = prompt ? cached / prompt : 0;
    const link = { href: `/requests/${encodeURIComponent(done.request_id)}/`, title: done.endpoint };
    setTimeout(() => Object.assign(this.#reveal("a"), link), LOGGED_AFTER_MS);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #reveal(selector) {
    return Object.assign(this.#part(selector), { hidden: false });
  }
}
