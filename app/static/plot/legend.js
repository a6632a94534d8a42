// Legends, as DOM elements for the page or drawn on a canvas for the PNG export.

import { createButton, createElement } from "../common/dom.js";

/**
 * @typedef {object} LegendEntry Without `fill` or `gradient`, it is a heading.
 * @property {string} text The text after the swatch.
 * @property {string} [prefix] The text before the swatch.
 * @property {string} [fill] The color of a marker swatch.
 * @property {string} [outline] The color of its outline.
 * @property {"circle" | "diamond"} [shape]
 * @property {string[]} [gradient] The colors of a gradient swatch.
 * @property {() => void} [onClear] If set, the entry has a Clear button that calls it.
 */

// Lengths are in CSS pixels.
const SWATCH_SIZE = 10;
const GRADIENT_WIDTH = 140;
const SPACING = 6;
export const LINE_HEIGHT = 20;

/**
 * @param {LegendEntry} entry
 * @returns {HTMLLIElement}
 */
export function createLegendItem({ text, prefix, fill, outline, shape, gradient, onClear }) {
  if (!fill && !gradient) return createElement("li", "", createElement("strong", "", text));
  const swatch = createElement("span", `swatch ${gradient ? "gradient" : (shape ?? "circle")}`);
  swatch.style.background = fill ?? `linear-gradient(to right, ${gradient})`;
  if (outline) swatch.style.boxShadow = `inset 0 0 0 2px ${outline}`;
  return createElement("li", "", prefix, swatch, text, onClear && createButton("Clear", onClear));
}

/**
 * Draw a legend with its top left corner at the origin.
 * @param {CanvasRenderingContext2D} context
 * @param {LegendEntry[]} entries
 * @param {number} maxWidth The width at which lines wrap.
 * @returns {number} The legend's height.
 */
export function drawLegend(context, entries, maxWidth) {
  const measureWidth = (text) => (text ? context.measureText(text).width + SPACING : 0);
  let [x, y] = [0, LINE_HEIGHT / 2];
  for (const entry of entries) {
    const swatchWidth = entry.gradient
      ? GRADIENT_WIDTH + SPACING
      : entry.fill
        ? SWATCH_SIZE + SPACING
        : 0;
    const entryWidth = measureWidth(entry.prefix) + swatchWidth + measureWidth(entry.text);
    if (x && x + entryWidth > maxWidth) [x, y] = [0, y + LINE_HEIGHT];
    context.fillText(entry.prefix ?? "", x, y);
    context.save();
    context.translate(x + measureWidth(entry.prefix), y);
    context.fillText(entry.text, swatchWidth, 0);
    if (swatchWidth) drawSwatch(context, entry);
    context.restore();
    x += entryWidth + SPACING;
  }
  return y + LINE_HEIGHT / 2;
}

function drawSwatch(context, { fill, outline, shape, gradient }) {
  if (gradient) {
    const fillStyle = (context.fillStyle = context.createLinearGradient(0, 0, GRADIENT_WIDTH, 0));
    gradient.forEach((color, i) => fillStyle.addColorStop(i / (gradient.length - 1), color));
    return context.fillRect(0, -SWATCH_SIZE / 2, GRADIENT_WIDTH, SWATCH_SIZE);
  }
  const marker = new Path2D(
    d3.symbol(shape === "diamond" ? d3.symbolDiamond2 : d3.symbolCircle, 60)(),
  );
  Object.assign(context, { fillStyle: fill, strokeStyle: outline ?? fill, lineWidth: 2 });
  context.translate(SWATCH_SIZE / 2, 0);
  context.fill(marker);
  context.stroke(marker);
}
