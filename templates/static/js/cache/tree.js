// One endpoint's tree, with sums over each subtree. A change makes only the path above it stale,
// so keeping up costs what changed, not what there is. Nothing recurses: a chain may be very deep.

export const FLAGS = { locked: 1, session: 2, protected: 4, pinned: 8 };

export const flagsOf = ({ ref_count, retention }) => (ref_count ? FLAGS.locked : 0) | (FLAGS[retention] ?? 0);

// The field of a summary that counts each tier and retention.
const TOTALS = {
  device: "used_tokens",
  host: "host_tokens",
  disk: "disk_tokens",
  session: "session_tokens",
  protected: "protected_tokens",
  pinned: "pinned_tokens",
};

class Node {
  parent = null;
  children = new Set();
  stale = false;

  // Sums over the node's subtree.
  branches = 1;
  longestPath = 0;
  members = 1;
  total = 0;
  oldest = 0; // a split makes a new id, but leaves this alone: branches keep their order
  maxHits = 0;
  flags = 0;

  /** `data` is the node as the server sends it. */
  constructor(data) {
    this.data = data;
  }

  get start() {
    let tokens = 0;
    for (let node = this.parent; node; node = node.parent) tokens += node.data.tokens;
    return tokens;
  }

  setParent(parent) {
    if (parent !== this.parent) {
      this.parent?.children.delete(this);
      this.parent?.#touch();
      parent?.children.add(this);
      this.parent = parent;
    }
    this.stale = true;
    parent?.#touch();
  }

  sumUp() {
    const { node_id, tokens, hits } = this.data;
    let [branches, longestPath, members, total, oldest, maxHits, flags] = [0, 0, 1, tokens, node_id, hits, flagsOf(this.data)];
    for (const child of this.children) {
      branches += child.branches;
      members += child.members;
      total += child.total;
      flags |= child.flags;
      longestPath = Math.max(longestPath, child.longestPath);
      oldest = Math.min(oldest, child.oldest);
      maxHits = Math.max(maxHits, child.maxHits);
    }
    Object.assign(this, { branches: branches || 1, longestPath: longestPath + tokens, members, total, oldest, maxHits, flags, stale: false });
  }

  #touch() {
    for (let node = this; node && !node.stale; node = node.parent) node.stale = true;
  }
}

export class Tree {
  summary = {};
  nodes = new Map(); // by id
  tenants = new Map(); // each one's prompt and cached tokens
  #root = new Node({ node_id: 0, tokens: 0, hits: 0 });

  apply({ nodes, removed = [], tenants = {}, ...summary }) {
    this.summary = summary;
    for (const [tenant, tokens] of Object.entries(tenants)) this.tenants.set(tenant, tokens);
    for (const id of removed) {
      this.nodes.get(id)?.setParent(null);
      this.nodes.delete(id);
    }
    for (const data of nodes) {
      const known = this.nodes.get(data.node_id);
      if (known) known.data = data;
      else this.nodes.set(data.node_id, new Node(data));
    }
    for (const { node_id, parent } of nodes) this.nodes.get(node_id).setParent(this.nodes.get(parent) ?? this.#root);
  }

  /** The summary and the number of nodes. Given a tenant, its counts are that tenant's alone. */
  figures(tenant) {
    if (!tenant) return { ...this.summary, nodes: this.nodes.size };
    const own = { nodes: 0, prompt_tokens: 0, cached_tokens: 0, ...this.tenants.get(tenant) };
    for (const total of Object.values(TOTALS)) own[total] = 0;
    for (const { data } of this.nodes.values()) {
      if (data.tenant !== tenant) continue;
      own.nodes += 1;
      own[TOTALS[data.tier]] += data.tokens;
      if (data.retention in TOTALS) own[TOTALS[data.retention]] += data.tokens;
    }
    return { ...this.summary, ...own };
  }

  /** Brings the sums up to date, and returns the nodes at the top. */
  measure() {
    const order = [this.#root];
    for (const node of order) {
      for (const child of node.children) if (child.stale) order.push(child);
    }
    while (order.length) order.pop().sumUp();
    return [...this.#root.children];
  }
}
