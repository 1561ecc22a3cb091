// Draws one frame of an icicle.

import { compact } from "../format.js";
import { FLAGS } from "./tree.js";

export const AXIS_HEIGHT = 22;

const OFF_DEVICE_OPACITY = 0.4;
const RETENTIONS = ["pinned", "protected", "session"]; // the strongest first
const OUTLINES = { hit: "locked", demote: "tier-host", promote: "tier-device", pin: "pinned", unpin: "pinned" };

export function paintAxis(ctx, palette, { start, span, step }, width, height) {
  ctx.font = palette.font;
  ctx.textBaseline = "middle";
  for (let tokens = 0; tokens <= span; tokens += step) {
    const x = Math.min(Math.round((tokens / span) * width), width - 1);
    ctx.fillStyle = palette.grid;
    ctx.fillRect(x, 0, 1, height + 4);
    ctx.fillStyle = palette.text;
    ctx.textAlign = tokens === 0 ? "left" : tokens === span ? "right" : "center";
    ctx.fillText(start + tokens ? compact(start + tokens) : "0 tokens", x, height + AXIS_HEIGHT - 7);
  }
  ctx.textAlign = "left";
}

export function paintCaption(ctx, palette, { text, y }) {
  ctx.fillStyle = palette.text;
  ctx.fillText(text, 6, y + 14);
}

export function paintBar(ctx, palette, swatch, bar, box) {
  const colours = palette[swatch];
  const faded = bar.tier !== "device" && !swatch.startsWith("tier-");
  ctx.globalAlpha = faded ? OFF_DEVICE_OPACITY : 1;
  fill(ctx, box, colours.fill);
  if (faded && box.height >= 8 && box.width >= 12) paintDashes(ctx, box, palette.text);
  ctx.globalAlpha = 1;
  if (bar.flags) paintFlags(ctx, palette, bar.flags, box);
  if (box.height < 14 || box.width < 28) return;
  const size = compact(bar.tokens);
  const full = `${size} tokens${bar.hits ? ` · ${bar.hits}×` : ""}${bar.tier === "device" ? "" : ` · ${bar.tier}`}`;
  const labels = [bar.parent === null ? `${bar.tenant} · ${full}` : full, full, `${size} tokens`, size];
  const label = labels.find((text) => ctx.measureText(text).width < box.width - 16);
  ctx.fillStyle = faded ? palette["heat-0"].label : colours.label;
  if (label) ctx.fillText(label, box.x + 9, box.y + Math.min(box.height, 28) / 2);
}

function paintDashes(ctx, { x, y, width, height }, colour) {
  Object.assign(ctx, { strokeStyle: colour, lineWidth: 1 });
  ctx.setLineDash([3, 3]);
  ctx.strokeRect(x + 0.5, y + 0.5, width - 2.5, height - 2.5);
  ctx.setLineDash([]);
}

/** Paints retention and lock flags on the bar's edges, where they show under any colouring. */
function paintFlags(ctx, palette, flags, { x, y, width, height }) {
  const [across, down] = [Math.max(width - 1.5, 2), Math.max(height - 1.5, 2)];
  const retention = RETENTIONS.find((name) => flags & FLAGS[name]);
  if (retention) {
    ctx.fillStyle = palette[retention].fill;
    ctx.fillRect(x, y, Math.min(across, 5), down);
  }
  if (flags & FLAGS.locked) {
    const thickness = Math.min(4, Math.max(down / 4, 1));
    ctx.fillStyle = palette.locked.fill;
    ctx.fillRect(x, y + down - thickness, across, thickness);
  }
}

/** `strength` falls from 1 to 0 as the event recedes. */
export function paintEvent(ctx, palette, kind, box, strength) {
  ctx.globalAlpha = strength;
  if (kind === "evict") fill(ctx, box, palette.evicted.fill);
  else if (kind === "split") fill(ctx, { ...box, x: box.x + box.width - 3, width: 5 }, palette.locked.fill);
  else outline(ctx, box, palette[OUTLINES[kind] ?? "heat-3"].fill);
  ctx.globalAlpha = 1;
}

export function outline(ctx, { x, y, width, height }, colour) {
  ctx.strokeStyle = colour;
  ctx.lineWidth = 2;
  ctx.beginPath();
  ctx.roundRect(x + 1, y + 1, Math.max(width - 3, 1), Math.max(height - 3, 1), 2);
  ctx.stroke();
}

function fill(ctx, { x, y, width, height }, colour) {
  ctx.fillStyle = colour;
  if (height < 8 || width < 12) {
    ctx.fillRect(x, y, Math.max(width - 1, 1), height > 2.5 ? height - 1 : height);
    return;
  }
  ctx.beginPath();
  ctx.roundRect(x, y, width - 1.5, height - 1.5, 3);
  ctx.fill();
}
