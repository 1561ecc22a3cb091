// The live cache page: frames and the chosen view go to the worker, and its scenes are shown.

import { titleOf } from "../format.js";
import { report } from "../freshness.js";
import { Colours } from "./colours.js";
import { showConversations } from "./conversations.js";
import { Details } from "./details.js";
import { Feed } from "./feed.js";
import { showGauges, showThrash, showTotals } from "./gauges.js";
import { Icicle } from "./icicle.js";
import { keyOf } from "./layout.js";
import { attachInteraction } from "./interaction.js";
import { follow } from "./socket.js";

const byId = (id) => document.getElementById(id);
const canvas = document.querySelector("#tree canvas");
const controls = byId("view").elements;
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
const colours = new Colours(byId("legend"));
const icicle = new Icicle(canvas, colours);
const details = new Details(byId("node"));
const feed = new Feed(byId("evictions"));

let selected = null; // { url, id }
let zooms = []; // the last is in focus
let disconnect = null; // null while paused

function sendView() {
  const [endpoint, tenant] = [controls.endpoint.value, controls.tenant.value];
  worker.postMessage({ ...icicle.size, endpoint, tenant, selected, focus: zooms.at(-1), hidden: document.hidden });
}

const actions = {
  selected: () => selected && icicle.bars.get(keyOf(selected.url, selected.id)),
  select(bar) {
    selected = bar ? { url: bar.url, id: bar.id } : null;
    sendView();
  },
  zoomIn({ url, id, ids, members, tokens }) {
    // A run of small nodes is stretched out; anything else is shown with all that follows it.
    const focus = { url, ids: ids ?? [id], span: !ids && members > 1 ? 4 * tokens : 0 };
    const last = zooms.at(-1);
    if (`${focus.ids} ${focus.span}` !== `${last?.ids} ${last?.span}`) zooms.push(focus);
    sendView();
  },
  zoomOut() {
    if (!zooms.pop()) selected = null;
    sendView();
  },
};
const refreshTip = attachInteraction(icicle, canvas, document.querySelector(".tip"), actions);

worker.onmessage = ({ data: scene }) => {
  const { endpoints, tenants } = scene;
  const shown = endpoints.filter(({ url }) => (controls.endpoint.value || url) === url);
  colours.show(controls.colour.value, tenants);
  icicle.show(scene);
  refreshTip();
  offer(controls.endpoint, endpoints.map((each) => [each.url, titleOf(each)]));
  offer(controls.tenant, tenants.map((name) => [name, name]).sort());
  showTotals(byId("totals"), shown, scene.tenant);
  showGauges(byId("gauges"), endpoints);
  showConversations(byId("conversations"), shown);
  showThrash(byId("thrash"), endpoints);
  details.show(scene.selected);
  feed.show(scene.evictions);
  byId("zoom-out").hidden = !scene.zoomed;
  byId("tree").hidden = byId("occupancy").hidden = endpoints.length === 0;
  byId("tree").classList.toggle("bare", scene.empty);
  byId("no-engines").hidden = endpoints.length > 0;
  byId("no-traffic").hidden = endpoints.length === 0 || !scene.empty;
};

worker.onerror = () => {
  disconnect?.();
  showState("Stopped: reload the page", "failed");
};

/** Sets a select's options after its first. What is chosen stays, even if it has gone. */
function offer(select, choices) {
  const [any, ...present] = select.options;
  const chosen = select.value;
  if (chosen && !choices.some(([value]) => value === chosen)) choices.push([chosen, select.selectedOptions[0].label]);
  if (`${present.map(({ value, label }) => [value, label])}` === `${choices}`) return;
  select.replaceChildren(any, ...choices.map(([value, label]) => new Option(label, value)));
  select.value = chosen;
}

function showState(text, tone) {
  Object.assign(byId("connection"), { textContent: text, className: `state ${tone}` });
}

function showConnection(connected) {
  if (connected) showState("Live", "healthy");
  else showState("Reconnecting", "reconnecting");
  report("socket", connected ? null : "update");
}

/** Pausing closes the socket, so no frames pile up. Resuming starts with a snapshot. */
function togglePause() {
  disconnect = disconnect
    ? disconnect()
    : follow({
        onFrame: (text) => worker.postMessage(text),
        onConnected: showConnection,
      });
  report("socket", null);
  showState(disconnect ? "Connecting" : "Paused", "checking");
  byId("pause").textContent = disconnect ? "Pause" : "Resume";
}

byId("pause").onclick = togglePause;
byId("zoom-in").onclick = () => selected && actions.zoomIn(actions.selected() ?? selected);
byId("zoom-out").onclick = () => {
  actions.zoomOut();
  canvas.focus();
};
byId("deselect").onclick = () => actions.select(null);
byId("view").onchange = ({ target }) => {
  if (target.name !== "colour") [zooms, selected] = [[], null];
  sendView();
};
byId("open-flush")?.addEventListener("click", () => byId("flush").showModal());
document.addEventListener("visibilitychange", sendView);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", sendView);
new ResizeObserver(sendView).observe(canvas);
sendView();
togglePause();
