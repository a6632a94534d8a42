// Rasterizes markers directly into an ImageData. This is many times faster than one canvas call per
// marker, and needs no GPU.

/**
 * @param {string} color A CSS color.
 * @returns {number} The opaque color as one 32-bit pixel of an ImageData.
 */
export function packColor(color) {
  const { r, g, b } = d3.rgb(color);
  return new Uint32Array(Uint8ClampedArray.of(r, g, b, 255).buffer)[0];
}

// A marker covers the pixel offsets whose norm is at most its radius.
const SHAPE_NORMS = { circle: Math.hypot, diamond: (dx, dy) => Math.abs(dx) + Math.abs(dy) };

/**
 * Draw a marker at each point of a layer. Markers that would cross the image's edge are skipped.
 * @param {ImageData} image
 * @param {Layer} layer
 * @param {Function[]} scales The linear x and y scales, from data coordinates to image pixels.
 * @param {object} style
 * @param {"circle" | "diamond"} style.shape
 * @param {number} style.radius In image pixels.
 * @param {number | Uint32Array} style.colors One packed color, or one for each point.
 */
export function drawMarkers(image, { xs, ys }, [xScale, yScale], { shape, radius, colors }) {
  const { width, height } = image;
  const pixels = new Uint32Array(image.data.buffer);
  const margin = Math.floor(radius);
  const deltas = d3.range(-margin, margin + 1);
  const mask = d3.cross(deltas, deltas).filter(([dy, dx]) => SHAPE_NORMS[shape](dx, dy) <= radius);
  const offsets = Int32Array.from(mask, ([dy, dx]) => dy * width + dx);
  const [left, top] = [xScale.invert(0), yScale.invert(0)];
  const [xSlope, ySlope] = [computeSlope(xScale), computeSlope(yScale)];
  for (let i = 0; i < xs.length; i++) {
    const column = Math.round((xs[i] - left) * xSlope);
    const row = Math.round((ys[i] - top) * ySlope);
    const isInside =
      column >= margin && column < width - margin && row >= margin && row < height - margin;
    if (!isInside) continue;
    const center = row * width + column;
    const color = typeof colors === "number" ? colors : colors[i];
    for (let j = 0; j < offsets.length; j++) pixels[center + offsets[j]] = color;
  }
}

function computeSlope(scale) {
  const [[domainStart, domainEnd], [rangeStart, rangeEnd]] = [scale.domain(), scale.range()];
  return (rangeEnd - rangeStart) / (domainEnd - domainStart);
}
