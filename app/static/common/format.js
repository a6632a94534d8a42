// Formatting of numbers, lists, and the names of features, rows and files.

const SIGNIFICANT_DIGITS = 4; // Counted from the first digit in which a range's ends differ.
const FLOAT64_DIGITS = 15;

/**
 * Format an integer with thousands separators.
 * @type {(value: number) => string}
 */
export const formatInteger = d3.format(",");

/**
 * @param {number} count
 * @param {string} noun In the singular.
 * @returns {string} Such as "1 point" or "1,200 points".
 */
export const formatCount = (count, noun) =>
  `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Create a formatter with enough digits to distinguish the values in a range, and to show their
 * integer parts unrounded.
 * @param {[number, number]} range The minimum and the maximum.
 * @returns {(value: number) => string}
 */
export function createRangeFormatter([low = 0, high = 0]) {
  const magnitude = Math.max(Math.abs(low), Math.abs(high)) || 1;
  const commonDigits = Math.max(Math.floor(Math.log10(magnitude / (high - low || magnitude))), 0);
  const integerDigits = Math.floor(Math.log10(magnitude)) + 1;
  const digits = Math.max(SIGNIFICANT_DIGITS + commonDigits, integerDigits);
  return d3.format(`,.${Math.min(digits, FLOAT64_DIGITS)}~g`);
}

/**
 * @param {number} value
 * @returns {string} `value` with four significant digits, or its whole integer part if longer.
 */
export const formatNumber = (value) => createRangeFormatter([value, value])(value);

/**
 * @param {string[]} items
 * @param {number} [maxItems] Further items are only counted.
 * @returns {string} Such as "a, b and 3 more".
 */
export function formatList(items, maxItems = 8) {
  const omitted = items.length > maxItems ? [`${formatInteger(items.length - maxItems)} more`] : [];
  return new Intl.ListFormat("en-GB").format([...items.slice(0, maxItems), ...omitted]);
}

/**
 * @param {object} model A model's description.
 * @param {number} index
 * @returns {string} The feature's name, or "feature <index>" if the model has no names.
 */
export const formatFeatureName = (model, index) =>
  model.feature_names?.[index] ?? `feature ${index}`;

/**
 * Identify a training point as the diagnostics do: by its id, or else by its row.
 * @param {object} trainingData The response of `GET /models/{name}/training`.
 * @param {number} index An index into the plotted sample.
 * @returns {string}
 */
export const formatRowName = ({ ids, id_name, rows }, index) =>
  ids ? `${id_name ?? "id"} ${ids[index]}` : `row ${rows[index]} (counting from 0)`;

/**
 * @param {{name: string, version: number}} model
 * @param {string} suffix
 * @returns {string} A download's name, such as "digits-v2.onnx".
 */
export const formatFileName = (model, suffix) => `${model.name}-v${model.version}${suffix}`;
