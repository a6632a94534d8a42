// The canvas above the markers: grid, highlights, arrows to far points, neighbors, and the
// interpolation path.

import { createRangeFormatter } from "../common/format.js";

// Lengths are in CSS pixels.
const TICK_SPACING = 110;
const PADDING = 6;
const ARROW_INSET = 10;
const HIGHLIGHT_RADIUS = 8;
const ENDPOINT_RADIUS = 10;
const NEIGHBOR_SIZE = 9; // Neighbors get squares, as circles mark new and highlighted points.
export const HIGHLIGHT_COLOR = "#d97706";
const FONT = "11px system-ui, sans-serif";

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Function[]} scales The x and y scales, from data coordinates to CSS pixels.
 * @param {object} scene Its points are [x, y] in data coordinates.
 * @param {number[][]} scene.path The interpolation path.
 * @param {number[][]} scene.highlightedPoints Each gets a circle.
 * @param {number[][][]} scene.neighborLinks Pairs of the selected point and one of its neighbors.
 * @param {number[][]} scene.farPoints Each gets an arrow while it is outside the viewport.
 * @param {[string, string]} scene.axisTitles
 * @param {string} scene.foreground The theme's text color.
 * @param {string} scene.background The theme's background color.
 */
export function drawOverlay(context, [xScale, yScale], scene) {
  const { path, highlightedPoints, farPoints, axisTitles, foreground, background } = scene;
  const toPixels = (points) => points.map(([x, y]) => [xScale(x), yScale(y)]);
  const size = [xScale.range()[1], yScale.range()[0]];
  Object.assign(context, {
    font: FONT,
    fillStyle: foreground,
    strokeStyle: foreground,
    textBaseline: "middle",
  });
  drawGrid(context, xScale, yScale, size, axisTitles);
  for (const point of toPixels(farPoints)) drawEdgeArrow(context, point, size);
  for (const link of scene.neighborLinks) drawNeighborLink(context, toPixels(link));
  context.lineWidth = 2;
  drawPath(context, toPixels(path), foreground, background);
  context.strokeStyle = HIGHLIGHT_COLOR;
  for (const point of toPixels(highlightedPoints))
    context.stroke(createCircle(point, HIGHLIGHT_RADIUS));
}

function createCircle(center, radius) {
  const circle = new Path2D();
  circle.arc(...center, radius, 0, 2 * Math.PI);
  return circle;
}

function drawNeighborLink(context, [origin, neighbor]) {
  context.lineWidth = 1;
  context.stroke(new Path2D(d3.line()([origin, neighbor])));
  context.lineWidth = 1.5;
  const corner = neighbor.map((coordinate) => coordinate - NEIGHBOR_SIZE / 2);
  context.strokeRect(...corner, NEIGHBOR_SIZE, NEIGHBOR_SIZE);
}

function drawGrid(context, xScale, yScale, [width, height], [xTitle, yTitle]) {
  const [xTicks, yTicks] = [
    xScale.ticks(width / TICK_SPACING),
    yScale.ticks(height / TICK_SPACING),
  ];
  const isAwayFromEdges = (offset, length) => offset > 4 * PADDING && offset < length - 4 * PADDING;
  context.save();
  context.globalAlpha = 0.07;
  for (const tick of xTicks) context.fillRect(Math.round(xScale(tick)), 0, 1, height);
  for (const tick of yTicks) context.fillRect(0, Math.round(yScale(tick)), width, 1);
  context.globalAlpha = 0.65;
  for (const tick of yTicks.filter((tick) => isAwayFromEdges(yScale(tick), height))) {
    context.fillText(createRangeFormatter(yScale.domain())(tick), PADDING, yScale(tick));
  }
  context.fillText(`↑ ${yTitle}`, PADDING, 2 * PADDING);
  context.textAlign = "center";
  for (const tick of xTicks.filter((tick) => isAwayFromEdges(xScale(tick), width))) {
    context.fillText(
      createRangeFormatter(xScale.domain())(tick),
      xScale(tick),
      height - 2 * PADDING,
    );
  }
  context.textAlign = "right";
  context.fillText(`${xTitle} →`, width - PADDING, height - 5 * PADDING);
  context.restore();
}

/** If `point` is outside the viewport, draw an arrow towards it at the edge. */
function drawEdgeArrow(context, point, size) {
  if (point.every((coordinate, axis) => coordinate >= 0 && coordinate <= size[axis])) return;
  const offset = point.map((coordinate, axis) => coordinate - size[axis] / 2);
  const fraction = d3.min(
    size,
    (length, axis) => (length / 2 - ARROW_INSET) / Math.abs(offset[axis]),
  );
  context.save();
  context.translate(...size.map((length, axis) => length / 2 + fraction * offset[axis]));
  context.rotate(Math.atan2(offset[1], offset[0]));
  context.fill(new Path2D("M7,0L-6,6L-3,0L-6,-6Z"));
  context.restore();
}

/** Draw a dotted line through `points`, and label its ends A and B. */
function drawPath(context, points, foreground, background) {
  context.save();
  Object.assign(context, { font: `bold ${FONT}`, textAlign: "center", lineCap: "round" });
  context.setLineDash([1, 6]);
  context.stroke(new Path2D(d3.line()(points) ?? ""));
  context.setLineDash([]);
  context.strokeStyle = background;
  const endpoints = points.length > 1 ? [points[0], points.at(-1)] : points;
  endpoints.forEach(([x, y], i) => {
    const circle = createCircle([x, y], ENDPOINT_RADIUS);
    context.fillStyle = foreground;
    context.fill(circle);
    context.stroke(circle);
    context.fillStyle = background;
    context.fillText("AB"[i], x, y + 1);
  });
  context.restore();
}
