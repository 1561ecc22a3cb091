// Draws the icicle chart on a canvas, and animates between layouts. It is idle when nothing moves.

import { keyOf } from "./layout.js";
import { AXIS_HEIGHT, outline, paintAxis, paintBar, paintCaption, paintEvent } from "./paint.js";

const MOVE_MS = 300;
const FADE_MS = 1200;
const MAX_BARS_ANIMATED = 600;
const MAX_EVENTS_SHOWN = 60; // in a busier tree they would be noise

const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");

export class Icicle {
  bars = new Map(); // by key

  #canvas;
  #colours;
  #palette;
  #scene;
  #events = [];
  #scheduled = false;
  #shownAt = -Infinity;
  #animated = false;

  constructor(canvas, colours) {
    this.#canvas = canvas;
    this.#colours = colours;
  }

  get size() {
    return { width: this.#canvas.clientWidth || 1, height: Math.max(1, this.#canvas.clientHeight - AXIS_HEIGHT) };
  }

  show(scene) {
    const now = performance.now();
    const progress = this.#progress(now);
    const small = scene.bars.length <= MAX_BARS_ANIMATED && scene.events.length <= MAX_EVENTS_SHOWN;
    this.#animated = small && !reducedMotion.matches;
    const events = (this.#animated ? scene.events : []).map(({ kind, endpoint, node_id }) => {
      const key = keyOf(endpoint, node_id);
      return { kind, key, evictedBar: kind === "evict" && this.bars.get(key), at: now };
    });
    const inserted = new Set(events.filter(({ kind }) => kind === "insert").map(({ key }) => key));
    const bars = new Map(scene.bars.map((bar) => [keyOf(bar.url, bar.id), bar]));
    for (const [key, bar] of this.#animated ? bars : []) {
      const before = this.bars.get(key);
      bar.from = before ? boxAt(before, progress) : { ...boxAt(bar, 1), width: inserted.has(key) ? 0 : bar.width };
    }
    this.#events = this.#animated ? [...this.#events, ...events].slice(-MAX_EVENTS_SHOWN) : [];
    [this.bars, this.#scene, this.#shownAt] = [bars, scene, now];
    this.#palette = this.#colours.palette(this.#canvas);
    this.#repaint();
  }

  #repaint() {
    if (this.#scheduled) return;
    this.#scheduled = true;
    requestAnimationFrame(() => {
      const now = performance.now();
      this.#scheduled = false;
      this.#events = this.#events.filter(({ at }) => now - at < FADE_MS);
      this.#paint(now);
      if (this.#events.length || this.#progress(now) < 1) this.#repaint();
    });
  }

  #progress(now) {
    return this.#animated ? 1 - (1 - Math.min(1, (now - this.#shownAt) / MOVE_MS)) ** 3 : 1;
  }

  #paint(now) {
    const { axis, captions, selected } = this.#scene;
    const [ctx, palette, progress] = [this.#clearedContext(), this.#palette, this.#progress(now)];
    paintAxis(ctx, palette, axis, this.size.width, this.size.height);
    for (const caption of captions) paintCaption(ctx, palette, caption);
    const strength = (at) => 1 - (now - at) / FADE_MS;
    // What was evicted lies beneath what remains, so that no living node looks evicted.
    for (const { kind, evictedBar, at } of this.#events) {
      if (evictedBar) paintEvent(ctx, palette, kind, evictedBar, strength(at));
    }
    for (const bar of this.bars.values()) {
      paintBar(ctx, palette, this.#colours.swatchOf(bar), bar, boxAt(bar, progress));
    }
    for (const { kind, key, at } of this.#events) {
      const bar = this.bars.get(key);
      if (bar) paintEvent(ctx, palette, kind, boxAt(bar, progress), strength(at));
    }
    const chosen = selected && this.bars.get(keyOf(selected.url, selected.id));
    if (chosen) outline(ctx, boxAt(chosen, progress), palette["heat-0"].label);
  }

  #clearedContext() {
    const canvas = this.#canvas;
    const width = Math.round(canvas.clientWidth * devicePixelRatio);
    const height = Math.round(canvas.clientHeight * devicePixelRatio);
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const ctx = canvas.getContext("2d");
    ctx.reset();
    ctx.scale(devicePixelRatio, devicePixelRatio);
    return ctx;
  }
}

function boxAt(bar, progress) {
  const at = (side) => (progress === 1 ? bar[side] : bar.from[side] + (bar[side] - bar.from[side]) * progress);
  return { x: at("x"), y: at("y"), width: at("width"), height: at("height") };
}
