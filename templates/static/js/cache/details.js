// The panel for the selected node, with the requests that ran through it.

import { count, duration, kept, plural, show } from "../format.js";

const ASK_EVERY_MS = 2000;

export class Details {
  #panel;
  #node = null;

  constructor(panel) {
    this.#panel = panel;
    setInterval(() => this.#refresh(), ASK_EVERY_MS);
  }

  show(node) {
    const same = node && node.url === this.#node?.url && node.id === this.#node?.id;
    this.#node = node;
    this.#panel.hidden = !node;
    if (!node) return;
    this.#panel.classList.toggle("gone", Boolean(node.gone));
    this.#describe();
    if (same) return;
    this.#panel.querySelector("ol").replaceChildren();
    this.#refresh();
  }

  #describe() {
    const { id, endpointName, gone, tokens, start, hits, last_accessed, ref_count, tier, retention, tenant, members, total } = this.#node;
    show(this.#panel.querySelector("header"), { title: `Node ${id}` });
    if (gone) return;
    show(this.#panel.querySelector("dl"), {
      tokens: `${count(tokens)}, from token ${count(start)}`,
      hits: count(hits),
      age: ref_count ? `Now, by ${plural(ref_count, "request")}` : `${duration(Date.now() / 1000 - last_accessed)} ago`,
      below: `${plural(total - tokens, "token")} in ${plural(members - 1, "node")}`,
      kept: kept({ tier, retention }),
      tenant,
      endpoint: endpointName,
    });
  }

  async #refresh() {
    const node = this.#node;
    if (!node || node.gone || document.hidden) return;
    this.#describe();
    const list = this.#panel.querySelector("ol");
    const query = new URLSearchParams({ endpoint: node.url, node_id: node.id });
    const reply = await fetch(`${list.dataset.source}?${query}`).catch(() => null);
    if (!reply?.ok || reply.redirected) return;
    const markup = await reply.text();
    const current = this.#node?.id === node.id && this.#node.url === node.url;
    if (current && !list.contains(document.activeElement)) list.innerHTML = markup;
  }
}
