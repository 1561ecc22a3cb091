// Lays trees out as an icicle on its side: a bar is as wide as its node has tokens, and as tall
// as the branches through it. What is too small to see is merged, so that the number of bars
// depends on the canvas and not on the tree.

import { titleOf } from "../format.js";
import { flagsOf } from "./tree.js";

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
  const wanted = ({ data }) => !tenant || data.tenant === tenant;
  const all = trees.map((tree) => ({ ...tree, roots: tree.measure().filter(wanted), start: 0 }));
  const zoomed = focus && zoom(all, focus);
  const bands = zoomed ? [zoomed] : all;
  const longestPath = (zoomed && focus.span) || bands.flatMap(({ roots }) => roots).reduce((most, top) => Math.max(most, top.longestPath), 64);
  const axis = { start: bands[0]?.start ?? 0, ...ticks(longestPath, width) };
  const captioned = bands.length > 1 && bands.length * CAPTION_HEIGHT < height / 2;
  const room = height - (captioned ? bands.length * CAPTION_HEIGHT : 0);
  const rows = bands.map(({ roots }) => roots.reduce((sum, top) => sum + top.branches, 0));
  const allRows = rows.reduce((sum, each) => sum + each, 0) || 1;

  const [bars, captions] = [[], []];
  let y = 0;
  bands.forEach((band, number) => {
    if (captioned) captions.push({ y, text: titleOf(band.summary) });
    y += captioned ? CAPTION_HEIGHT : 0;
    // A third of the room is shared evenly, so that a quiet endpoint is seen beside a busy one.
    const share = (2 * rows[number]) / (3 * allRows) + 1 / (3 * bands.length);
    const rowHeight = Math.min(TALLEST_ROW, (room * share) / (rows[number] || 1));
    place(band, { x: width / axis.span, y: rowHeight, top: y, span: axis.span }, bars);
    y += rowHeight * rows[number];
  });
  return { bars, captions, axis, zoomed: Boolean(zoomed) };
}

function place({ summary: { url }, roots, start: offset }, scale, bars) {
  const pending = [{ siblings: roots, start: 0, row: 0 }];
  while (pending.length) {
    let { siblings, start, row } = pending.pop();
    for (const group of rowsOf(siblings, scale.y)) {
      const { last, length, ...bar } = group.length > 1 ? bundle(group) : run(group[0], scale.x);
      const { node_id: id, tenant, tier, retention, parent, last_accessed } = group[0].data;
      const [x, y] = [start * scale.x, scale.top + row * scale.y];
      const [width, height] = [length * scale.x, bar.branches * scale.y];
      bars.push({ url, id, tenant, tier, retention, parent, last_accessed, start: offset + start, x, y, width, height, ...bar });
      if (last?.children.size && start + length < scale.span) pending.push({ siblings: [...last.children], start: start + length, row });
      row += bar.branches;
    }
  }
}

/** The band narrowed to the focus, or null if all of its nodes have been evicted. */
function zoom(bands, { url, ids }) {
  const band = bands.find(({ summary }) => summary.url === url);
  const roots = Array.from(ids, (id) => band?.nodes.get(id)).filter(Boolean);
  return roots.length ? { ...band, roots, start: roots[0].start } : null;
}

/** Groups siblings into rows, merging those too thin to see. */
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

/** A bar for one node, merged with its chain of only children while too narrow to see. */
function run(node, tokenWidth) {
  let [last, length, members, flags] = [node, node.data.tokens, 1, flagsOf(node.data)];
  while (last.children.size === 1) {
    const [next] = last.children;
    if ((length + next.data.tokens) * tokenWidth >= NARROWEST_BAR) break;
    last = next;
    length += next.data.tokens;
    members += 1;
    flags |= flagsOf(next.data);
  }
  return { last, length, members, flags, tokens: length, branches: node.branches, hits: node.data.hits, ids: null };
}

/** One bar for several thin subtrees, as long as the longest. */
function bundle(group) {
  const bar = { last: null, length: 0, members: 0, flags: 0, tokens: 0, branches: 0, hits: 0, ids: null };
  for (const node of group) {
    bar.length = Math.max(bar.length, node.longestPath);
    bar.members += node.members;
    bar.flags |= node.flags;
    bar.tokens += node.total;
    bar.branches += node.branches;
    bar.hits = Math.max(bar.hits, node.maxHits);
  }
  bar.ids = Float64Array.from(group, (node) => node.data.node_id); // to zoom to; quick to pass on
  return bar;
}

/** The axis's step and span, rounded so that they stay put while the tree grows a little. */
function ticks(longestPath, width) {
  const roughStep = Math.max(1, longestPath / Math.max(2, width / 90));
  const magnitude = 10 ** Math.floor(Math.log10(roughStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= roughStep);
  return { step, span: step * Math.ceil(longestPath / step) };
}
