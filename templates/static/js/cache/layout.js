// Lays trees out as an icicle on its side: a bar is as wide as its node has tokens, and as tall
// as the branches through it. What is too small to see is merged, so that the number of bars
// depends on the canvas and not on the tree.

import { marksOf } from "./tree.js";

const TALLEST_ROW = 44;
const THINNEST_ROW = 3;
const NARROWEST_BAR = 8;
const CAPTION_HEIGHT = 24;

export const keyOf = (url, id) => `${id} ${url}`;

/**
 * A `focus` narrows the view to some siblings of one tree, and what lies under them.
 * Sizes are in CSS pixels.
 */
export function layOut(trees, { width, height, tenant, focus }) {
  const wanted = ({ facts }) => !tenant || facts.tenant === tenant;
  const all = trees.map((tree) => ({ ...tree, tops: tree.measure().filter(wanted), start: 0 }));
  const zoomed = focus && zoom(all, focus);
  const bands = zoomed ? [zoomed] : all;
  const reach = (zoomed && focus.span) || bands.flatMap(({ tops }) => tops).reduce((most, top) => Math.max(most, top.reach), 64);
  const axis = { start: bands[0]?.start ?? 0, ...ticks(reach, width) };
  const captioned = bands.length > 1 && bands.length * CAPTION_HEIGHT < height / 2;
  const room = height - (captioned ? bands.length * CAPTION_HEIGHT : 0);
  const rows = bands.map(({ tops }) => tops.reduce((sum, top) => sum + top.branches, 0));
  const allRows = rows.reduce((sum, each) => sum + each, 0) || 1;

  const [bars, captions] = [[], []];
  let y = 0;
  bands.forEach((band, number) => {
    if (captioned) captions.push({ y, name: band.summary.destination, url: band.summary.url });
    y += captioned ? CAPTION_HEIGHT : 0;
    // A third of the room is shared evenly, so that a quiet endpoint is seen beside a busy one.
    const share = (2 * rows[number]) / (3 * allRows) + 1 / (3 * bands.length);
    const rowHeight = Math.min(TALLEST_ROW, (room * share) / (rows[number] || 1));
    place(band, { x: width / axis.span, y: rowHeight, top: y, span: axis.span }, bars);
    y += rowHeight * rows[number];
  });
  return { bars, captions, axis, zoomed: Boolean(zoomed) };
}

function place({ summary: { url }, tops, start: offset }, scale, bars) {
  const pending = [{ siblings: tops, start: 0, row: 0 }];
  while (pending.length) {
    let { siblings, start, row } = pending.pop();
    for (const group of rowsOf(siblings, scale.y)) {
      const { last, length, ...bar } = group.length > 1 ? bundle(group) : run(group[0], scale.x);
      const { node_id: id, tenant, tier, retention, parent, last_accessed } = group[0].facts;
      const [x, y] = [start * scale.x, scale.top + row * scale.y];
      const [width, height] = [length * scale.x, bar.branches * scale.y];
      bars.push({ url, id, tenant, tier, retention, parent, last_accessed, start: offset + start, x, y, width, height, ...bar });
      if (last?.children.size && start + length < scale.span) pending.push({ siblings: [...last.children], start: start + length, row });
      row += bar.branches;
    }
  }
}

/** Null once all that was in focus has been evicted. */
function zoom(bands, { url, ids }) {
  const band = bands.find(({ summary }) => summary.url === url);
  const tops = Array.from(ids, (id) => band?.nodes.get(id)).filter(Boolean);
  return tops.length ? { ...band, tops, start: tops[0].start } : null;
}

/** The siblings in order: each alone, or as many together as it takes to be seen. */
function rowsOf(siblings, rowHeight) {
  const groups = [];
  let room = 0;
  for (const node of siblings.sort((a, b) => a.oldest - b.oldest)) {
    const height = node.branches * rowHeight;
    if (room <= 0 || height >= THINNEST_ROW) {
      groups.push([]);
      room = THINNEST_ROW;
    }
    groups.at(-1).push(node);
    room -= height;
  }
  return groups;
}

/** One node, with as many only children after it as it takes to be seen. */
function run(node, tokenWidth) {
  let [last, length, members, marks] = [node, node.facts.tokens, 1, marksOf(node.facts)];
  while (last.children.size === 1) {
    const [next] = last.children;
    if ((length + next.facts.tokens) * tokenWidth >= NARROWEST_BAR) break;
    last = next;
    length += next.facts.tokens;
    members += 1;
    marks |= marksOf(next.facts);
  }
  return { last, length, members, marks, tokens: length, branches: node.branches, hits: node.facts.hits, ids: null };
}

/** Whole subtrees that share one thin row, drawn as long as the longest. */
function bundle(group) {
  const bar = { last: null, length: 0, members: 0, marks: 0, tokens: 0, branches: 0, hits: 0, ids: null };
  for (const node of group) {
    bar.length = Math.max(bar.length, node.reach);
    bar.members += node.members;
    bar.marks |= node.marks;
    bar.tokens += node.total;
    bar.branches += node.branches;
    bar.hits = Math.max(bar.hits, node.hottest);
  }
  bar.ids = Float64Array.from(group, (node) => node.facts.node_id); // to zoom to; quick to pass on
  return bar;
}

/** Round numbers, so that the scale holds still while the tree grows a little. */
function ticks(reach, width) {
  const roughStep = Math.max(1, reach / Math.max(2, width / 90));
  const magnitude = 10 ** Math.floor(Math.log10(roughStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= roughStep);
  return { step, span: step * Math.ceil(reach / step) };
}
