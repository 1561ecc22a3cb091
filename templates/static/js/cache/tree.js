// One endpoint's tree, with sums over each subtree. A change makes only the path above it stale,
// so keeping up costs what changed, not what there is. Nothing recurses: a chain may be very deep.

export const MARKS = { locked: 1, session: 2, protected: 4, pinned: 8 };

export const marksOf = ({ ref_count, retention }) => (ref_count ? MARKS.locked : 0) | (MARKS[retention] ?? 0);

class Node {
  above = null;
  children = new Set();
  stale = false;

  // Over the node and all under it.
  branches = 1;
  reach = 0;
  members = 1;
  total = 0;
  oldest = 0; // a split makes a new id, but leaves this alone: branches keep their order
  hottest = 0;
  marks = 0;

  /** `facts` is the node as the server sends it. */
  constructor(facts) {
    this.facts = facts;
  }

  get start() {
    let tokens = 0;
    for (let node = this.above; node; node = node.above) tokens += node.facts.tokens;
    return tokens;
  }

  moveUnder(above) {
    if (above !== this.above) {
      this.above?.children.delete(this);
      this.above?.#touch();
      above?.children.add(this);
      this.above = above;
    }
    this.stale = true;
    above?.#touch();
  }

  sumUp() {
    const { node_id, tokens, hits } = this.facts;
    let [branches, reach, members, total, oldest, hottest, marks] = [0, 0, 1, tokens, node_id, hits, marksOf(this.facts)];
    for (const child of this.children) {
      branches += child.branches;
      members += child.members;
      total += child.total;
      marks |= child.marks;
      reach = Math.max(reach, child.reach);
      oldest = Math.min(oldest, child.oldest);
      hottest = Math.max(hottest, child.hottest);
    }
    Object.assign(this, { branches: branches || 1, reach: reach + tokens, members, total, oldest, hottest, marks, stale: false });
  }

  #touch() {
    for (let node = this; node && !node.stale; node = node.above) node.stale = true;
  }
}

export class Tree {
  summary = {};
  nodes = new Map(); // by id
  #root = new Node({ node_id: 0, tokens: 0, hits: 0 });

  apply({ nodes, removed = [], ...summary }) {
    this.summary = summary;
    for (const id of removed) {
      this.nodes.get(id)?.moveUnder(null);
      this.nodes.delete(id);
    }
    for (const facts of nodes) {
      const known = this.nodes.get(facts.node_id);
      if (known) known.facts = facts;
      else this.nodes.set(facts.node_id, new Node(facts));
    }
    for (const { node_id, parent } of nodes) this.nodes.get(node_id).moveUnder(this.nodes.get(parent) ?? this.#root);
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
