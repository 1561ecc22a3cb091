// Draws one frame of an icicle.

import { compact, hostOf } from "../format.js";
import { MARKS } from "./tree.js";

export const AXIS_HEIGHT = 22;

const OFF_DEVICE_OPACITY = 0.4;
const RETENTIONS = ["pinned", "protected", "session"]; // the strongest first
const OUTLINES = { hit: "locked", demote: "tier-host", promote: "tier-device", pin: "pinned", unpin: "pinned" };

export function paintAxis(pen, palette, { start, span, step }, width, height) {
  pen.font = palette.font;
  pen.textBaseline = "middle";
  for (let tokens = 0; tokens <= span; tokens += step) {
    const x = Math.min(Math.round((tokens / span) * width), width - 1);
    pen.fillStyle = palette.grid;
    pen.fillRect(x, 0, 1, height + 4);
    pen.fillStyle = palette.text;
    pen.textAlign = tokens === 0 ? "left" : tokens === span ? "right" : "center";
    pen.fillText(start + tokens ? compact(start + tokens) : "0 tokens", x, height + AXIS_HEIGHT - 7);
  }
  pen.textAlign = "left";
}

export function paintCaption(pen, palette, { name, url, y }) {
  pen.fillStyle = palette.text;
  pen.fillText(`${name || "Engine"} · ${hostOf(url)}`, 6, y + 14);
}

export function paintBar(pen, palette, swatch, bar, box) {
  const colours = palette[swatch];
  const faded = bar.tier !== "device" && !swatch.startsWith("tier-");
  pen.globalAlpha = faded ? OFF_DEVICE_OPACITY : 1;
  fill(pen, box, colours.fill);
  if (faded && box.height >= 8 && box.width >= 12) paintDashes(pen, box, palette.text);
  pen.globalAlpha = 1;
  if (bar.marks) paintMarks(pen, palette, bar.marks, box);
  if (box.height < 14 || box.width < 28) return;
  const size = compact(bar.tokens);
  const full = `${size} tokens${bar.hits ? ` · ${bar.hits}×` : ""}${bar.tier === "device" ? "" : ` · ${bar.tier}`}`;
  const labels = [bar.parent === null ? `${bar.tenant} · ${full}` : full, full, `${size} tokens`, size];
  const label = labels.find((text) => pen.measureText(text).width < box.width - 16);
  pen.fillStyle = faded ? palette["heat-0"].label : colours.label;
  if (label) pen.fillText(label, box.x + 9, box.y + Math.min(box.height, 28) / 2);
}

function paintDashes(pen, { x, y, width, height }, colour) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: 1 });
  pen.setLineDash([3, 3]);
  pen.strokeRect(x + 0.5, y + 0.5, width - 2.5, height - 2.5);
  pen.setLineDash([]);
}

/** On the bar's edges, so that they show under any colouring. */
function paintMarks(pen, palette, marks, { x, y, width, height }) {
  const [across, down] = [Math.max(width - 1.5, 2), Math.max(height - 1.5, 2)];
  const retention = RETENTIONS.find((name) => marks & MARKS[name]);
  if (retention) {
    pen.fillStyle = palette[retention].fill;
    pen.fillRect(x, y, Math.min(across, 5), down);
  }
  if (marks & MARKS.locked) {
    const thickness = Math.min(4, Math.max(down / 4, 1));
    pen.fillStyle = palette.locked.fill;
    pen.fillRect(x, y + down - thickness, across, thickness);
  }
}

/** `strength` falls from 1 to 0 as the event recedes. */
export function paintEvent(pen, palette, kind, box, strength) {
  pen.globalAlpha = strength;
  if (kind === "evict") fill(pen, box, palette.evicted.fill);
  else if (kind === "split") fill(pen, { ...box, x: box.x + box.width - 3, width: 5 }, palette.locked.fill);
  else outline(pen, box, palette[OUTLINES[kind] ?? "heat-3"].fill);
  pen.globalAlpha = 1;
}

export function outline(pen, { x, y, width, height }, colour) {
  pen.strokeStyle = colour;
  pen.lineWidth = 2;
  pen.beginPath();
  pen.roundRect(x + 1, y + 1, Math.max(width - 3, 1), Math.max(height - 3, 1), 2);
  pen.stroke();
}

function fill(pen, { x, y, width, height }, colour) {
  pen.fillStyle = colour;
  if (height < 8 || width < 12) {
    pen.fillRect(x, y, Math.max(width - 1, 1), height > 2.5 ? height - 1 : height);
    return;
  }
  pen.beginPath();
  pen.roundRect(x, y, width - 1.5, height - 1.5, 3);
  pen.fill();
}
