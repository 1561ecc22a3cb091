// Each endpoint's conversations against its capacity, and each destination's queue.

import { compact, count, duration, eachRow, nameOf, plural, show } from "../format.js";

const STATES = ["running", "idle", "waiting"];
const PRIORITIES = ["interactive", "normal", "batch"];

export function showConversations(card, endpoints) {
  const loaded = endpoints.filter(({ load }) => load);
  const queues = new Map(endpoints.filter(({ queue }) => queue).map(({ queue }) => [queue.destination, queue]));
  card.hidden = loaded.length === 0;
  eachRow(card.querySelector("#loads"), "load-row", loaded, showLoad);
  eachRow(card.querySelector("#queues"), "queue-row", [...queues.values()], showQueue);
}

function showLoad(row, endpoint) {
  const { destination, load } = endpoint;
  const { capacity_tokens: capacity, waiting_tokens: waiting, max_in_flight: limit } = load;
  const held = load.running_tokens + load.idle_tokens;
  const tokens = capacity ? `${compact(held)} of ${compact(capacity)} tokens held` : "Capacity unknown, so no room is held";
  show(row, {
    name: destination || "Engine",
    url: nameOf(endpoint),
    conversations: STATES.map((state) => `${count(load[state])} ${state}`).join(" · "),
    tokens: waiting ? `${tokens}; ${compact(waiting)} waiting` : tokens,
    limit: limit ? `At most ${plural(limit, "request")} at once` : "",
  });
  // Demand can exceed the capacity, so the bar is as long as the larger of the two.
  const share = (part) => `${(100 * part) / Math.max(capacity, held + waiting, 1)}%`;
  for (const state of STATES) row.querySelector(`.${state}`).style.width = share(load[`${state}_tokens`]);
  row.querySelector(".capacity").style.left = share(capacity);
  row.querySelector(".load").hidden = !capacity;
}

function showQueue(row, { destination, waiting, longest_wait_seconds: longest }) {
  const present = PRIORITIES.filter((priority) => waiting[priority]);
  show(row, {
    destination,
    requests: plural(present.reduce((sum, priority) => sum + waiting[priority], 0), "request"),
    priorities: present.map((priority) => `${count(waiting[priority])} ${priority}`).join(", "),
    longest: duration(longest),
  });
}
