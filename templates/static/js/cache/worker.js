// A web worker that parses frames, lays the trees out, and posts scenes that are ready to draw.

import { nameOf } from "../format.js";
import { TreeMirrors } from "./mirrors.js";
import { layOut } from "./layout.js";

const SHORTEST_PAUSE_MS = 100;
const LONGEST_PAUSE_MS = 150;
const EVICTIONS_SHOWN = 50;

const mirrors = new TreeMirrors();
let view = null;
let timer = null;
let pauseUntil = 0;

onmessage = ({ data }) => {
  if (typeof data === "string") {
    mirrors.apply(JSON.parse(data));
    timer ??= setTimeout(sendScene, pauseUntil - performance.now());
  } else {
    view = data;
    if (pauseUntil) sendScene();
  }
};

function sendScene() {
  const began = performance.now();
  clearTimeout(timer);
  timer = null;
  if (!view.hidden) postMessage(scene());
  mirrors.events = [];
  const took = performance.now() - began;
  pauseUntil = began + took + Math.min(Math.max(4 * took, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS);
}

function scene() {
  const trees = [...mirrors.trees.values()].sort((a, b) => a.summary.url.localeCompare(b.summary.url));
  const wanted = (url, tenant) => (view.endpoint || url) === url && (view.tenant || tenant) === tenant;
  const shown = trees.filter(({ summary }) => wanted(summary.url, view.tenant));
  const evictions = mirrors.evictions.filter((each) => wanted(each.endpoint, each.tenant)).slice(-EVICTIONS_SHOWN);
  return {
    ...layOut(shown, view),
    endpoints: trees.map((tree) => tree.figures(view.tenant)),
    tenant: view.tenant,
    empty: trees.every(({ nodes }) => !nodes.size),
    tenants: [...mirrors.tenants],
    evictions: evictions.map((each) => ({ ...each, endpointName: endpointName(each.endpoint) })),
    events: mirrors.events,
    selected: view.selected && describe(view.selected),
  };
}

const endpointName = (url) => nameOf(mirrors.trees.get(url)?.summary ?? { url });

function describe({ url, id }) {
  const node = mirrors.trees.get(url)?.nodes.get(id);
  if (!node) return { url, id, gone: true };
  return { ...node.data, url, endpointName: endpointName(url), id, start: node.start, members: node.members, total: node.total };
}
