// Categorical and continuous color scales for a label, a feature or a prediction.

import { createRangeFormatter } from "../common/format.js";
import { computeFences, isInRange } from "./fences.js";
import { packColor } from "./raster.js";

/**
 * @typedef {object} ColorColumn One value for each point, as strings, numbers or both.
 * @property {string} title
 * @property {string[]} [strings]
 * @property {Float64Array} [numbers] NaN marks a missing value.
 */

/**
 * @typedef {object} ColorScale
 * @property {(column: ColorColumn) => Uint32Array} computeColors One packed color for each point.
 * @property {(column: ColorColumn, index: number) => string} formatValue
 * @property {LegendEntry[]} legendEntries
 */

export const PALETTE = d3.schemeObservable10;
const GRAY = "#c3c7d1";
// The colors that must contrast with the plot's background. A canvas cannot use CSS variables.
const LIGHT_THEME = { muted: GRAY, fill: "#fff", outline: "#1a2033", solid: "#66708c" };
const DARK_THEME = { muted: "#4a5166", fill: "#14161e", outline: "#fff", solid: "#e6e9f2" };
export const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
const CATEGORY_COLORS = [
  ...PALETTE,
  ...PALETTE.map((color) => d3.rgb(color).darker(1.3).formatHex()),
];
const GRADIENT_COLORS = d3.quantize((t) => d3.interpolateViridis(0.08 + 0.87 * t), 128);
const MISSING = "missing";

/**
 * @returns {{muted: string, fill: string, outline: string, solid: string}} The current theme's
 *   colors: `muted` for training points without a value, and the others for new points.
 */
export const getThemeColors = () => (darkModeQuery.matches ? DARK_THEME : LIGHT_THEME);

/**
 * @param {Array<?number>} values
 * @returns {Float64Array} `values`, with NaN for null.
 */
export const toFloat64Array = (values) => Float64Array.from(values, (value) => value ?? NaN);

/**
 * Create one scale for all `columns`. Numeric features get a continuous scale. So do numeric labels
 * that have fractions, or more distinct values than there are category colors.
 * @param {ColorColumn[]} columns
 * @returns {ColorScale}
 */
export function createColorScale(columns) {
  const hasNumbers = columns.every(({ numbers }) => numbers);
  const numbers = hasNumbers
    ? Float64Array.from(columns.flatMap((column) => [...column.numbers]))
    : [];
  const presentNumbers = numbers.filter((number) => !Number.isNaN(number));
  const isContinuous =
    hasNumbers &&
    (columns.some(({ strings }) => !strings) ||
      !presentNumbers.every(Number.isInteger) ||
      new Set(presentNumbers).size > CATEGORY_COLORS.length);
  return isContinuous
    ? createContinuousScale(presentNumbers, presentNumbers.length < numbers.length)
    : createCategoricalScale(columns);
}

/** The most frequent categories get a color each. The others and missing values are gray. */
function createCategoricalScale(columns) {
  const formatValue = ({ strings, numbers }, i) =>
    Number.isNaN(numbers?.[i]) ? MISSING : (strings ? strings[i] : String(numbers[i])) || MISSING;
  const listCategories = (column) =>
    Array.from(column.strings ?? column.numbers, (_, i) => formatValue(column, i));
  const counts = new Map();
  for (const name of columns.flatMap(listCategories)) counts.set(name, (counts.get(name) ?? 0) + 1);
  const hasMissingValues = counts.delete(MISSING);
  const names = d3
    .sort(counts.keys(), (name) => -counts.get(name))
    .slice(0, CATEGORY_COLORS.length)
    .sort(new Intl.Collator(undefined, { numeric: true }).compare);
  const colorsByName = new Map(names.map((name, i) => [name, packColor(CATEGORY_COLORS[i])]));
  const grayLabels = [counts.size > names.length && "other", hasMissingValues && MISSING].filter(
    Boolean,
  );
  const packedGray = packColor(GRAY);
  return {
    formatValue,
    computeColors: (column) =>
      Uint32Array.from(listCategories(column), (name) => colorsByName.get(name) ?? packedGray),
    legendEntries: [
      ...names.map((name, i) => ({ fill: CATEGORY_COLORS[i], text: name })),
      ...(grayLabels.length ? [{ fill: GRAY, text: grayLabels.join(" or ") }] : []),
    ],
  };
}

/** The gradient spans the `values` inside their fences. Outliers are clamped to its ends. */
function createContinuousScale(values, hasMissingValues) {
  const [fences] = computeFences([values]);
  const [low = 0, high = 0] = d3.extent(values.filter((value) => isInRange(value, fences)));
  const [minimum, maximum] = d3.extent(values);
  const formatNumber = createRangeFormatter([low, high]);
  const scale = d3
    .scaleQuantize([low, high], GRADIENT_COLORS.map(packColor))
    .unknown(packColor(GRAY));
  const gradientEntry = {
    gradient: GRADIENT_COLORS,
    prefix: `${minimum < low ? "≤ " : ""}${formatNumber(low)}`,
    text: `${maximum > high ? "≥ " : ""}${formatNumber(high)}`,
  };
  return {
    formatValue: ({ strings, numbers }, i) =>
      Number.isNaN(numbers[i]) ? MISSING : (strings?.[i] ?? formatNumber(numbers[i])),
    computeColors: ({ numbers }) => Uint32Array.from(numbers, scale),
    legendEntries: [gradientEntry, ...(hasMissingValues ? [{ fill: GRAY, text: MISSING }] : [])],
  };
}
