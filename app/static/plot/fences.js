// Outlier fences, like Tukey's but from the 5th and 95th percentiles. Axes and color scales exclude
// the values outside them, which would compress all others into a small range.

const TAIL_FRACTION = 0.05;
// The margin as a multiple of the interpercentile range. For a Gaussian, the fences are at 6.6 std.
const MARGIN_FACTOR = 1.5;
const MAX_SAMPLE_SIZE = 2000; // Enough to estimate the percentiles.

/**
 * @param {Float64Array[]} columns NaN is ignored. The widest column sets the margin of all.
 * @returns {Array<[number, number]>} The lower and the upper fence of each column.
 */
export function computeFences(columns) {
  const percentiles = columns.map((values) => {
    const stride = Math.ceil(values.length / MAX_SAMPLE_SIZE);
    const sorted = values.filter((value, i) => i % stride === 0 && !Number.isNaN(value)).sort();
    const tailCount = Math.ceil(TAIL_FRACTION * (sorted.length - 1));
    return [sorted[tailCount], sorted.at(-1 - tailCount)];
  });
  const margin = MARGIN_FACTOR * d3.max(percentiles, ([low, high]) => high - low);
  return percentiles.map(([low, high]) =>
    margin > 0 ? [low - margin, high + margin] : [-Infinity, Infinity],
  );
}

/**
 * @param {number} value
 * @param {[number, number]} range Includes both ends.
 * @returns {boolean}
 */
export const isInRange = (value, [low, high]) => value >= low && value <= high;
