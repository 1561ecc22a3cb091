// The list of recent evictions.

import { duration, fromTemplate, plural, show, utc } from "../format.js";

const MAX_ROWS_HIGHLIGHTED = 5;
const BURST_PAUSE_MS = 400; // nobody reads a list that is replaced more often

const clock = utc({ timeStyle: "medium" });

export class Feed {
  #list;
  #rows = new Map(); // by the eviction's number
  #latest = [];
  #paused = false;

  constructor(list) {
    this.#list = list;
  }

  /** Shows the evictions, which are given oldest first. */
  show(evictions) {
    this.#latest = evictions;
    const arrivals = evictions.filter(({ number }) => !this.#rows.has(number)).length;
    if (this.#paused || (!arrivals && evictions.length === this.#rows.size)) return;
    const burst = arrivals > MAX_ROWS_HIGHLIGHTED;
    const rows = new Map(evictions.map((each) => [each.number, this.#rows.get(each.number) ?? row(each, !burst)]));
    for (const [number, element] of this.#rows) if (!rows.has(number)) element.remove();
    let below = null;
    for (const element of rows.values()) {
      if (!element.isConnected) this.#list.insertBefore(element, below);
      below = element;
    }
    this.#rows = rows;
    this.#paused = burst;
    if (burst) setTimeout(() => this.#resume(), BURST_PAUSE_MS);
  }

  #resume() {
    this.#paused = false;
    this.show(this.#latest);
  }
}

function row({ tokens, at, reason, age, hits, tenant, endpointName }, highlighted) {
  const element = fromTemplate("eviction-row");
  element.classList.toggle("arriving", highlighted);
  show(element, {
    what: `Evicted ${plural(tokens, "token")}`,
    time: `${clock(at)} UTC`,
    why: `${reason} · idle ${duration(age)} · ${plural(hits, "hit")}`,
    where: `${tenant} · ${endpointName}`,
  });
  return element;
}
