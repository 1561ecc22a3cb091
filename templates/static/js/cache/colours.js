// The three ways to colour a tree. The stylesheet owns the colours: they are read off the legend.

import { fromTemplate, show } from "../format.js";

const TENANT_COLOURS = 6;

export class Colours {
  mode = "heat";
  #legend;
  #tenants = [];

  constructor(legend) {
    this.#legend = legend;
  }

  /** The class of the legend's swatch that this bar takes. */
  swatchOf({ hits, tier, tenant }) {
    if (this.mode === "tier") return `tier-${tier}`;
    if (this.mode === "tenant") return `tenant-${this.#tenants.indexOf(tenant) + 1}`;
    return `heat-${hits >= 8 ? 3 : Math.min(hits, 2)}`;
  }

  /** Shows the legend for a mode. Tenants after the first few share one colour. */
  show(mode, tenants) {
    this.mode = mode;
    for (const row of this.#legend.querySelectorAll("[data-mode]")) row.hidden = !row.dataset.mode.includes(mode);
    const others = this.#legend.querySelector("#other-tenants");
    others.hidden = tenants.length <= TENANT_COLOURS;
    for (const name of tenants.slice(this.#tenants.length, TENANT_COLOURS)) {
      const entry = fromTemplate("tenant-swatch");
      entry.querySelector("i").className = `tenant-${this.#tenants.push(name)}`;
      show(entry, { name });
      others.before(entry);
    }
  }

  palette(canvas) {
    const { color, borderColor, fontFamily } = getComputedStyle(canvas);
    const palette = { text: color, grid: borderColor, font: `11px ${fontFamily}` };
    for (const swatch of this.#legend.querySelectorAll("i")) {
      const style = getComputedStyle(swatch);
      palette[swatch.className] = { fill: style.backgroundColor, label: style.color };
    }
    return palette;
  }
}
