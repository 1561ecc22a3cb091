// Mouse, touch and keyboard input on the bars: the tooltip, selection and zoom.

import { count, duration, kept, plural } from "../format.js";

const EDGE = 0.01; // bars that touch may differ by this much

// For each key, whether `other` lies in that direction from `bar`, and how far.
const DIRECTIONS = {
  ArrowRight: (bar, other) => other.x > bar.x && inRow(other, bar.y) && other.x,
  ArrowLeft: (bar, other) => other.x < bar.x && inRow(other, bar.y) && -other.x - 1,
  ArrowDown: (bar, other) => other.y >= bar.y + bar.height - EDGE && other.y * 1e4 + Math.abs(other.x - bar.x),
  ArrowUp: (bar, other) => other.y + other.height <= bar.y + EDGE && -other.y * 1e4 + Math.abs(other.x - bar.x) - 1e4,
};

/** Returns a function to call when the bars have moved. */
export function attachInteraction(icicle, canvas, tip, { selected, select, zoomIn, zoomOut }) {
  let pointer = null;
  const under = ({ x, y }) => [...icicle.bars.values()].find((bar) => inRow(bar, y) && x >= bar.x && x < bar.x + Math.max(bar.width, 3));
  const at = ({ offsetX, offsetY }) => ({ x: offsetX, y: offsetY });

  function describe(bar, { x, y } = {}) {
    tip.hidden = !bar;
    if (!bar) return;
    tip.textContent = summaryOf(bar).join("\n");
    tip.style.left = `${Math.max(0, Math.min(x + 12, canvas.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${y + 16}px`;
  }

  canvas.onpointermove = (event) => {
    if (event.pointerType === "touch") return;
    pointer = at(event);
    describe(under(pointer), pointer);
  };
  canvas.onpointerleave = canvas.onblur = () => describe((pointer = null));
  canvas.onclick = (event) => select(under(at(event)));
  canvas.ondblclick = (event) => {
    const bar = under(at(event));
    if (bar) zoomIn(bar);
    else zoomOut();
  };
  canvas.onkeydown = (event) => {
    const bar = selected();
    if (event.key === "Enter" && bar) zoomIn(bar);
    if (event.key === "Escape") zoomOut();
    describe((pointer = null));
    if (!(event.key in DIRECTIONS)) return;
    event.preventDefault();
    const next = bar ? (neighbour(icicle.bars, bar, DIRECTIONS[event.key]) ?? bar) : icicle.bars.values().next().value;
    select(next);
    if (next) describe(next, { x: next.x, y: next.y + Math.min(next.height, 28) - 12 });
  };
  return () => pointer && describe(under(pointer), pointer);
}

const inRow = (bar, y) => y >= bar.y - EDGE && y < bar.y + bar.height - EDGE;

function neighbour(bars, bar, direction) {
  let [nearest, least] = [null, Infinity];
  for (const other of bars.values()) {
    const distance = direction(bar, other);
    if (distance !== false && distance < least) [nearest, least] = [other, distance];
  }
  return nearest;
}

function summaryOf({ members, tokens, start, branches, hits, last_accessed, tenant, ...node }) {
  const place = `From token ${count(start)}, on ${count(branches)} ${branches === 1 ? "branch" : "branches"}`;
  if (members > 1) return [plural(tokens, "token"), `In ${count(members)} nodes: zoom in to see them`, place];
  const use = `${plural(hits, "hit")}, last used ${duration(Date.now() / 1000 - last_accessed)} ago`;
  return [plural(tokens, "token"), place, use, kept(node), `Tenant ${tenant}`];
}
