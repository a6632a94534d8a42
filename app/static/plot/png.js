// Export of the scatter plots as one PNG.

import { createElement } from "../common/dom.js";
import { LINE_HEIGHT, drawLegend } from "./legend.js";

const PIXEL_RATIO = 2; // Enough resolution for a slide or a printed page.
const MARGIN = 16; // In CSS pixels.

/**
 * Render plots side by side, with their titles above and the legend below.
 * @param {HTMLElement} card Supplies the theme's text and background colors.
 * @param {Array<{title: string, plot: ScatterPlot}>} panels
 * @param {LegendEntry[]} legendEntries
 * @returns {Promise<Blob>}
 */
export function renderPng(card, panels, legendEntries) {
  const { color, backgroundColor } = getComputedStyle(card);
  const canvas = createElement("canvas");
  const context = canvas.getContext("2d");
  const textStyle = {
    font: "13px system-ui, sans-serif",
    textBaseline: "middle",
    fillStyle: color,
  };
  const width = d3.sum(panels, ({ plot }) => plot.size[0] + MARGIN) - MARGIN;
  const height = LINE_HEIGHT + panels[0].plot.size[1] + MARGIN / 2;
  const legendHeight = drawLegend(Object.assign(context, textStyle), legendEntries, width);

  // Resizing the canvas also erases that legend, which was drawn only to measure its height.
  canvas.width = PIXEL_RATIO * (width + 2 * MARGIN);
  canvas.height = PIXEL_RATIO * (height + legendHeight + 2 * MARGIN);
  context.fillStyle = backgroundColor;
  context.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(context, textStyle).scale(PIXEL_RATIO, PIXEL_RATIO);
  context.translate(MARGIN, MARGIN);
  let left = 0;
  for (const { title, plot } of panels) {
    context.fillText(title, left, LINE_HEIGHT / 3, plot.size[0]);
    for (const plotCanvas of plot.renderCanvases(PIXEL_RATIO)) {
      context.drawImage(plotCanvas, left, LINE_HEIGHT, ...plot.size);
    }
    left += plot.size[0] + MARGIN;
  }
  context.translate(0, height);
  drawLegend(context, legendEntries, width);
  return new Promise((resolve) => canvas.toBlob(resolve));
}
