// Numbers as people read them, and putting text on the page as text.

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number) => whole.format(number);
export const compact = (number) => (number < 100_000 ? whole : short).format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (part, all) => (all ? `${((100 * part) / all).toFixed(1)}%` : "–");

/** A replica goes by its name, since its port may change. An outside engine has only its address. */
export const nameOf = ({ url, replica }) => replica || url.replace(/^\w+:\/\//, "");
export const titleOf = (endpoint) => `${endpoint.destination || "Engine"} · ${nameOf(endpoint)}`;

/** A formatter of Unix time. The whole console shows UTC. */
export function utc(parts) {
  const format = new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", ...parts });
  return (seconds) => format.format(1000 * seconds);
}

const TIERS = { device: "On the device", host: "In host memory", disk: "On disk" };
const RETENTIONS = { normal: "", session: ", for a session", protected: ", protected", pinned: ", pinned" };

export const kept = ({ tier, retention }) => TIERS[tier] + RETENTIONS[retention];

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

/** Gives each `[data-show=name]` inside `root` the text `texts[name]`. */
export function show(root, texts) {
  for (const element of root.querySelectorAll("[data-show]")) {
    const text = texts[element.dataset.show];
    if (element.textContent !== text) element.textContent = text;
  }
}

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

/** Reuses the rows that are there, so that focus and a text selection survive. */
export function eachRow(list, template, items, fill) {
  while (list.children.length > items.length) list.lastChild.remove();
  items.forEach((item, number) => fill(list.children[number] ?? list.appendChild(fromTemplate(template)), item));
}
