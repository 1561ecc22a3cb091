// The browser's copy of every endpoint's tree. It lives in the worker.

import { Tree } from "./tree.js";

const EVICTIONS_KEPT = 500;
const MAX_EVENTS = 300; // between two scenes; more could not be told apart

export class TreeMirrors {
  trees = new Map(); // by URL
  tenants = new Set(); // in the order first seen, which gives each a lasting colour
  evictions = [];
  events = [];
  #evictionCount = 0;

  apply(frame) {
    if (frame.type === "snapshot") {
      this.trees.clear();
      this.evictions = [];
    }
    for (const change of frame.endpoints ?? frame.changes) this.#change(change);
    for (const event of frame.recent_evictions ?? frame.events) {
      if (event.kind === "evict") this.evictions.push({ ...event, number: ++this.#evictionCount });
      if (frame.events && this.events.length < MAX_EVENTS) this.events.push(event);
    }
    if (this.evictions.length > 2 * EVICTIONS_KEPT) this.evictions = this.evictions.slice(-EVICTIONS_KEPT);
  }

  #change(change) {
    if (!this.trees.has(change.url)) this.trees.set(change.url, new Tree());
    this.trees.get(change.url).apply(change);
    for (const { tenant } of change.nodes) this.tenants.add(tenant);
    for (const tenant of Object.keys(change.tenants)) this.tenants.add(tenant);
  }
}
