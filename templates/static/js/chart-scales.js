// A chart's axes: where their ticks go, and how values are written.

import { utc } from "./format.js";

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const date = utc({ day: "numeric", month: "short" });
const clock = utc({ timeStyle: "short" });
const exactClock = utc({ timeStyle: "medium" });

const DAY = 86_400;
const ROUND_TIMES = [60, 120, 300, 600, 1200, 1800, 3600, 10_800, 21_600, 43_200, DAY, 2 * DAY, 5 * DAY, 10 * DAY];

export const UNITS = {
  count: short,
  rate: (share) => `${+(100 * share).toFixed(1)}%`,
  ms: (ms) => (ms < 1000 ? `${short(ms)} ms` : `${short(ms / 1000)} s`),
  tokens: (tokens) => `${short(tokens)} tokens an engine`,
  time: (at) => `${date(at)} ${(at % 60 ? exactClock : clock)(at)} UTC`,
};

/** A scale from zero to a round number. `share` maps a value to 0..1. */
export function linearScale(values, unit) {
  const most = Math.max(...values, unit === "rate" ? 0.04 : 4);
  const magnitude = 10 ** Math.floor(Math.log10(most / 4));
  const steps = unit === "rate" ? [1, 2, 2.5, 5, 10] : [1, 2, 5, 10];
  const step = magnitude * steps.find((each) => each * magnitude * 4 >= most);
  const count = Math.ceil(most / step - 1e-9);
  return { ticks: Array.from({ length: count + 1 }, (_, index) => index * step), share: (value) => value / (count * step) };
}

export function logScale(values) {
  const powers = values.length ? values.map(Math.log10) : [1, 3];
  const low = Math.floor(Math.min(...powers));
  const high = Math.max(low + 1, Math.ceil(Math.max(...powers)));
  const ticks = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  return { ticks, share: (value) => (Math.log10(value) - low) / (high - low) };
}

/** Pairs of an index into `x` and its label. Times are round, and at most `room` of them. */
export function xLabels({ axis, x }, room) {
  if (axis === "tokens") return x.map((tokens, index) => [index, short(tokens)]);
  const every = ROUND_TIMES.find((seconds) => (x.at(-1) - x[0]) / seconds <= room) ?? ROUND_TIMES.at(-1);
  return [...x.entries()].filter(([, at]) => at % every === 0).map(([index, at]) => [index, (at % DAY ? clock : date)(at)]);
}
