// The figures: totals, each endpoint's occupancy, and the warning for one that thrashes.

import { compact, count, duration, eachRow, nameOf, percent, plural, show, utc } from "../format.js";

const PARTS = {
  pinned_tokens: "pinned",
  protected_tokens: "protected",
  session_tokens: "held for sessions",
  host_tokens: "in host memory",
  disk_tokens: "on disk",
};

const moment = utc({ day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });

/** `tenant` names the one whose figures the endpoints hold, or is empty for all. */
export function showTotals(element, endpoints, tenant) {
  const sized = endpoints.filter((each) => each.capacity_tokens);
  const sum = (field, among = endpoints) => among.reduce((total, each) => total + each[field], 0);
  const estimated = endpoints.filter((each) => !each.exact).length;
  show(element, {
    hitRate: percent(sum("cached_tokens"), sum("prompt_tokens")),
    ofTenant: tenant ? `of ${tenant}’s prompt tokens` : "of prompt tokens",
    cached: compact(sum("cached_tokens")),
    ofPrompt: `of ${compact(sum("prompt_tokens"))} sent`,
    occupancy: percent(sum("used_tokens", sized), sum("capacity_tokens")),
    ofCapacity: `${compact(sum("used_tokens", sized))} of ${compact(sum("capacity_tokens"))} tokens`,
    nodes: count(sum("nodes")),
    onEndpoints: `on ${plural(endpoints.length, "endpoint")}${estimated ? `, ${estimated} estimated` : ""}`,
  });
}

export function showGauges(list, endpoints) {
  eachRow(list, "gauge-row", endpoints, (row, endpoint) => {
    const { destination, exact, used_tokens: used, capacity_tokens: capacity, counted_since: since } = endpoint;
    show(row, {
      name: destination || "Engine",
      url: nameOf(endpoint),
      accuracy: exact ? "Exact" : "Estimated",
      occupancy: capacity ? `${count(used)} of ${count(capacity)} tokens` : `${count(used)} tokens, capacity unknown`,
      breakdown: breakdown(endpoint),
      hitRate: percent(endpoint.cached_tokens, endpoint.prompt_tokens),
      since: since ? `since ${moment(since)} UTC` : "",
    });
    row.querySelector("meter").value = used / (capacity || Infinity);
    const badge = row.querySelector(".badge");
    badge.classList.toggle("warning", !exact);
    badge.title = exact ? "Reported by the engine" : "Worked out from recent requests to this engine. What it held before the fleet started is not known.";
  });
}

function breakdown(tokens) {
  const parts = Object.entries(PARTS).filter(([field]) => tokens[field]);
  const unbroken = ([field, words]) => `${compact(tokens[field])} ${words}`.replaceAll(" ", "\u00a0");
  return parts.map(unbroken).join(" · ");
}

export function showThrash(list, endpoints) {
  const thrashing = endpoints.filter((each) => each.thrash);
  eachRow(list, "thrash-row", thrashing, (row, endpoint) => {
    const { destination, exact, thrash } = endpoint;
    show(row, {
      name: `${destination || "The engine"} (${nameOf(endpoint)})`,
      period: duration(thrash.seconds),
      requests: plural(thrash.requests, "request"),
      share: percent(thrash.lost_tokens, thrash.prompt_tokens),
      remedy: exact ? "raise its deployment's kv_tokens or host_kv_tokens" : "give the engine more memory for its KV cache",
    });
  });
}
