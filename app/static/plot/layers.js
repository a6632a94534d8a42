// The scatter plot's layers: the training points, and new points as outlined circles or diamonds.

import {
  createRangeFormatter,
  formatInteger,
  formatNumber,
  formatRowName,
} from "../common/format.js";
import { getThemeColors } from "./colors.js";
import { packColor } from "./raster.js";

/** @typedef {{scale: ColorScale, column: ColorColumn}} Coloring */

/**
 * @typedef {object} NewPoints
 * @property {number[]} embeddedRows The indices of the rows that have an embedding.
 * @property {Float64Array[]} components
 * @property {?Float64Array} novelty Null if the model does not compute novelty.
 * @property {?ColorColumn} prediction
 * @property {(rowIndex: number) => string[]} getTooltipLines
 * @property {(rowIndex: number) => void} onSelect
 */

const OUTLINE_WIDTH = 1.6; // In CSS pixels.
const MAX_OUTLINED_POINTS = 2000; // More outlines would merge, so larger layers are drawn solid.
const NOVEL_COLOR = "#e5253a";
const MARKER_TYPES = [
  { name: "new", isNovel: false, shape: "circle", extraRadius: 0 },
  { name: "novel", isNovel: true, shape: "diamond", extraRadius: 2, color: NOVEL_COLOR },
];

/**
 * @param {number} [novelty] A novelty score from the API.
 * @returns {boolean}
 */
export const isNovel = (novelty) => novelty > 1;

const joinLines = (...lines) => lines.filter(Boolean).join("\n");

/** Return a function from a point's index to the tooltip line with its coordinates. */
function createCoordinateFormatter(xs, ys) {
  const [formatX, formatY] = [xs, ys].map((values) => createRangeFormatter(d3.extent(values)));
  return (i) => `at ${formatX(xs[i])}, ${formatY(ys[i])}`;
}

/**
 * @param {object} trainingData The response of `GET /models/{name}/training`.
 * @param {[number, number]} axes The components to plot. One that the model lacks is all zeros.
 * @param {object} options
 * @param {?Coloring} options.coloring
 * @param {string} options.defaultColor The color of all points if there is no `coloring`.
 * @param {(index: number) => void} options.onSelect
 * @returns {Layer}
 */
export function createTrainingLayer(trainingData, axes, { coloring, defaultColor, onSelect }) {
  const [xs, ys] = axes.map(
    (axis) => new Float64Array(trainingData.components[axis] ?? trainingData.rows.length),
  );
  const { scale, column } = coloring ?? {};
  const formatCoordinates = createCoordinateFormatter(xs, ys);
  const formatColorValue = (i) => column && `${column.title}: ${scale.formatValue(column, i)}`;
  const colors = column ? scale.computeColors(column) : packColor(defaultColor);
  return {
    xs,
    ys,
    styles: [{ shape: "circle", colors, extraRadius: 0 }],
    formatTooltip: (i) =>
      joinLines(formatRowName(trainingData, i), formatColorValue(i), formatCoordinates(i)),
    onSelect,
  };
}

/**
 * @param {NewPoints} newPoints
 * @param {[number, number]} axes The components to plot.
 * @param {?Coloring} coloring
 * @returns {Layer[]} The ordinary points and, if novelty was computed, the novel points. Each layer
 *   also has a `legendEntry`.
 */
export function createNewPointLayers(
  { components, novelty, getTooltipLines, embeddedRows, onSelect },
  axes,
  coloring,
) {
  const theme = getThemeColors();
  const pointColors = coloring?.scale.computeColors(coloring.column);
  return MARKER_TYPES.filter((type) => novelty || !type.isNovel).map((type) => {
    const { shape, extraRadius } = type;
    const rows = embeddedRows.filter((row) => isNovel(novelty?.[row]) === type.isNovel);
    const [xs, ys] = axes.map((axis) =>
      Float64Array.from(rows, (row) => components[axis]?.[row] ?? 0),
    );
    const isOutlined = rows.length <= MAX_OUTLINED_POINTS;
    const [fill, outline] = isOutlined
      ? [theme.fill, type.color ?? theme.outline]
      : [type.color ?? theme.solid];
    const outlineRadius = extraRadius + OUTLINE_WIDTH * (shape === "diamond" ? 2 : 1);
    const colors = pointColors
      ? Uint32Array.from(rows, (row) => pointColors[row])
      : packColor(fill);
    const formatCoordinates = createCoordinateFormatter(xs, ys);
    const formatNovelty = (i) => novelty && `novelty: ${formatNumber(novelty[rows[i]])}`;
    return {
      xs,
      ys,
      styles: [
        outline && { shape, colors: packColor(outline), extraRadius: outlineRadius },
        { shape, colors, extraRadius },
      ].filter(Boolean),
      formatTooltip: (i) =>
        joinLines(...getTooltipLines(rows[i]), formatNovelty(i), formatCoordinates(i)),
      onSelect: (i) => onSelect(rows[i]),
      legendEntry: { fill, outline, shape, text: `${type.name} (${formatInteger(rows.length)})` },
    };
  });
}
