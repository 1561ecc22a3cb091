// <line-chart>: a small SVG chart, read by pointer or arrow keys. `fleet.pages.charts` fills it.
//
//   data-chart='{"title", "unit", "log", "axis": "time" | "tokens", "x": […],
//                "lines": [{"name", "y": [number or null, …], "tone": 1 to 6, "dashed"}]}'

import { logScale, linearScale, UNITS, xLabels } from "./chart-scales.js";

const MARGIN = { top: 12, right: 16, bottom: 24, left: 56 };
const LABEL_WIDTH = 72;
const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

function shape(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function box(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

const look = (line) => `tone-${line.tone}${line.dashed ? " dashed" : ""}`;

/** The stretches of a line that have values, as lists of indexes: what is unknown stays a gap. */
function runs(values) {
  const found = [];
  values.forEach((value, index) => {
    if (value === null) return;
    if (found.at(-1)?.at(-1) === index - 1) found.at(-1).push(index);
    else found.push([index]);
  });
  return found;
}

class LineChart extends HTMLElement {
  #observer = new ResizeObserver(() => this.#draw());
  #chosen = null;

  connectedCallback() {
    this.chart = JSON.parse(this.dataset.chart);
    this.replaceChildren();
    this.plot = shape(this, "svg", { role: "img", tabindex: 0, "aria-label": `${this.chart.title}. Arrow keys read the values.` });
    this.reading = box(this, "div", "reading");
    this.reading.role = "status";
    const legend = box(this, "ul", "keys");
    for (const line of this.chart.lines) box(legend, "li", look(line), line.name);

    this.plot.onpointermove = this.plot.onpointerdown = (event) => this.#choose(this.#nearest(event));
    this.plot.onpointerleave = ({ pointerType }) => pointerType === "touch" || this.#choose(null);
    this.plot.onblur = () => this.#choose(null);
    this.plot.onkeydown = (event) => this.#step(event);
    this.#draw();
    this.#observer.observe(this);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
  }

  #draw() {
    const { chart, plot } = this;
    const { width, height } = plot.getBoundingClientRect();
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const values = chart.lines.flatMap((line) => line.y).filter((value) => value !== null);
    const scale = chart.log ? logScale(values) : linearScale(values, chart.unit);
    const places = chart.axis === "tokens" ? chart.x.map(Math.log) : chart.x;
    const span = places.at(-1) - places[0];
    this.xs = places.map((place) => left + (right - left) * (span ? (place - places[0]) / span : 0.5));
    this.y = (value) => bottom - (bottom - top) * scale.share(value);

    plot.replaceChildren();
    for (const tick of scale.ticks) {
      shape(plot, "path", { class: "grid", d: `M${left},${this.y(tick)}H${right}` });
      shape(plot, "text", { class: "y", x: left - 8, y: this.y(tick) }, UNITS[chart.unit](tick));
    }
    let free = -Infinity;
    for (const [index, label] of xLabels(chart, (right - left) / LABEL_WIDTH)) {
      if (this.xs[index] < free) continue;
      shape(plot, "text", { class: "x", x: this.xs[index], y: height - 5 }, label);
      free = this.xs[index] + 8 * label.length;
    }
    for (const line of chart.lines) this.#drawLine(line, bottom);
    if (!values.length) shape(plot, "text", { class: "x", x: (left + right) / 2, y: (top + bottom) / 2 - 12 }, "No data");
    this.cursor = shape(plot, "g", {});
    this.extent = `${top}V${bottom}`;
  }

  #drawLine(line, bottom) {
    const group = shape(this.plot, "g", { class: look(line) });
    for (const run of runs(line.y)) {
      const d = `M${run.map((index) => `${this.xs[index]},${this.y(line.y[index])}`).join("L")}`;
      if (this.chart.lines.length === 1) shape(group, "path", { class: "area", d: `${d}V${bottom}H${this.xs[run[0]]}` });
      shape(group, "path", { class: "line", d });
      const isMeasured = this.chart.axis === "tokens" && !line.dashed;
      if (run.length === 1 || isMeasured) for (const index of run) this.#dot(group, line, index, 2.5);
    }
  }

  #dot(parent, line, index, r) {
    shape(parent, "circle", { class: look(line), cx: this.xs[index], cy: this.y(line.y[index]), r });
  }

  #nearest({ clientX }) {
    const distances = this.xs.map((x) => Math.abs(x - clientX + this.plot.getBoundingClientRect().left));
    return distances.indexOf(Math.min(...distances));
  }

  #step(event) {
    if (event.key === "Escape") this.#choose(null);
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    const wanted = (this.#chosen ?? this.xs.length) + STEPS[event.key];
    this.#choose(Math.max(0, Math.min(this.xs.length - 1, wanted)));
  }

  #choose(index) {
    if (index === this.#chosen) return;
    const { chart, cursor, reading } = this;
    this.#chosen = index;
    this.toggleAttribute("reading", index !== null);
    cursor.replaceChildren();
    reading.replaceChildren();
    if (index === null) return;
    const x = this.xs[index];
    shape(cursor, "path", { class: "cursor", d: `M${x},${this.extent}` });
    box(reading, "p", "hint", UNITS[chart.axis](chart.x[index]));
    for (const line of chart.lines) {
      const value = line.y[index];
      if (value !== null) this.#dot(cursor, line, index, 4);
      box(box(reading, "p", look(line), `${line.name} `), "b", "last", value === null ? "–" : UNITS[chart.unit](value));
    }
    const beside = x > this.clientWidth / 2 ? x - reading.offsetWidth - 12 : x + 12;
    reading.style.left = `${Math.max(0, Math.min(beside, this.clientWidth - reading.offsetWidth))}px`;
  }
}

customElements.define("line-chart", LineChart);

// A part marked [data-refreshes] waits while nobody sees it, and while somebody is reading it.
document.addEventListener("htmx:beforeRequest", (event) => {
  const part = event.detail.elt;
  if (!part.matches("[data-refreshes]")) return;
  const isRead = part.querySelector("[reading], :focus-visible") || !getSelection().isCollapsed;
  if (document.hidden || isRead) event.preventDefault();
});
