// A small SVG line chart.

import { createRangeFormatter } from "../common/format.js";
import { PALETTE } from "./colors.js";

// Lengths are in the units of the SVG's viewBox.
const MARGIN = { top: 8, right: 10, bottom: 20 };
const TITLE_HEIGHT = 14;
const DIGIT_WIDTH = 6.5; // In the axes' font.
const Y_TICK_SPACING = 35;

/**
 * @param {number[][]} series The y values of each line, at x = 1, 2, 3 and so on.
 * @param {object} options
 * @param {string} options.ariaLabel
 * @param {number} options.width
 * @param {number} options.height
 * @param {Array<[number, string]>} options.xTicks Pairs of an x value and its label.
 * @param {string} [options.xTitle]
 * @param {[number, string]} [options.referenceLine] The x value and the label of a vertical line.
 * @param {(value: number) => string} [options.formatY] Formats the y axis's ticks.
 * @returns {SVGElement}
 */
export function createLineChart(series, options) {
  const { ariaLabel, width, height, xTicks, xTitle, referenceLine } = options;
  const bottom = height - MARGIN.bottom - (xTitle ? TITLE_HEIGHT : 0);
  const yTickCount = Math.round(bottom / Y_TICK_SPACING);
  const yScale = d3.scaleLinear(d3.extent(series.flat()), [bottom, MARGIN.top]).nice(yTickCount);
  const formatY = options.formatY ?? createRangeFormatter(yScale.domain());
  const left =
    8 + DIGIT_WIDTH * d3.max(yScale.ticks(yTickCount), (tick) => formatY(tick).length + 0.5);
  const xScale = d3.scaleLinear([1, series[0].length], [left, width - MARGIN.right]);
  const svg = d3.create("svg").attr("class", "chart").attr("viewBox", [0, 0, width, height]);
  svg.attr("role", "img").attr("aria-label", ariaLabel);
  const appendAxis = (x, y) =>
    svg.append("g").attr("class", "axis").attr("transform", `translate(${x},${y})`);
  const appendText = (text, x, y) =>
    svg.append("text").attr("class", "title").attr("x", x).attr("y", y).text(text);
  const xLabels = new Map(xTicks);
  const xAxis = d3.axisBottom(xScale).tickValues(xLabels.keys());
  appendAxis(0, bottom).call(xAxis.tickFormat((x) => xLabels.get(x)));
  const yAxis = d3.axisLeft(yScale).ticks(yTickCount).tickFormat(formatY);
  appendAxis(left, 0).call(yAxis.tickSize(left + MARGIN.right - width));
  if (xTitle) appendText(xTitle, d3.mean(xScale.range()), height - 3);
  if (referenceLine) {
    const x = xScale(referenceLine[0]);
    const isInLeftHalf = x < width / 2;
    svg.append("path").attr("class", "reference-line").attr("d", `M${x},${MARGIN.top}V${bottom}`);
    const label = appendText(
      referenceLine[1],
      x + (isInLeftHalf ? 4 : -4),
      (MARGIN.top + bottom) / 2,
    );
    label.style("text-anchor", isInLeftHalf ? "start" : "end");
  }
  const line = d3.line((_, i) => xScale(i + 1), yScale);
  series.forEach((values, seriesIndex) => {
    const color = PALETTE[seriesIndex];
    const group = svg.append("g").attr("fill", color);
    group.append("path").attr("class", "line").attr("stroke", color).attr("d", line(values));
    const markers = group.selectAll("circle").data(values).join("circle");
    markers.attr("r", 2.2).attr("cx", line.x()).attr("cy", yScale);
  });
  return svg.node();
}
