// A canvas scatter plot with D3's scales and zoom, operated by pointer or keyboard.
//
// Both axes have the same scale, because Isomap preserves distances.

import { $, createElement } from "../common/dom.js";
import { computeFences, isInRange } from "./fences.js";
import { drawOverlay } from "./overlay.js";
import { drawMarkers } from "./raster.js";

/**
 * @typedef {object} Layer A set of points. Later layers are drawn above earlier ones.
 * @property {Float64Array} xs
 * @property {Float64Array} ys
 * @property {Array<{shape: string, colors: number | Uint32Array, extraRadius: number}>} styles
 *   Each style draws one marker per point, in order.
 * @property {(index: number) => string} formatTooltip
 * @property {(index: number) => void} [onSelect]
 */

// Lengths are in CSS pixels.
const HOVER_RADIUS = 14;
const ARROW_KEY_STEP = 24;
const INITIAL_MARGINS = [90, 70]; // The total horizontal and vertical margins around the points.
const [MIN_MARKER_RADIUS, MAX_MARKER_RADIUS] = [1, 3.6];
const ZOOM_FACTOR = 1.5;
const MAX_SUPERSAMPLED_POINTS = 20_000; // Larger plots use the screen's pixel ratio, for speed.
const MAX_EDGE_ARROWS = 50;
const DOUBLE_CLICK_MILLISECONDS = 300; // A click selects only if no second one follows in this time.
const KEY_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** A zoomable scatter plot with a tooltip and a focused point. */
export class ScatterPlot {
  /** Called when the user presses Escape. */
  onEscape;
  /** The points outside the first layer's fences, as [x, y]. `resetZoom` updates them. */
  farPoints = [];
  #node;
  #selection;
  #zoom = d3.zoom().scaleExtent([0.05, 1e9]);
  #scene = { layers: [], path: [], highlightedPoints: [], neighborLinks: [], axisTitles: ["", ""] };
  #bounds = [
    [-1, 1],
    [-1, 1],
  ];
  #focusedPoint = null; // {layer, index}
  #image;
  #animationFrameId = 0;
  #clickTimer;

  /** @param {HTMLElement} node The container, which sets the size and receives the input events. */
  constructor(node) {
    this.#node = node;
    const tooltip = Object.assign(createElement("div", "tooltip"), { role: "status" });
    const canvases = [createElement("canvas", "markers"), createElement("canvas", "overlay")];
    node.append(...canvases, createElement("div", "focus-ring"), tooltip);
    const focusAtPointer = (event) => this.#focusNearestPoint(d3.pointer(event), HOVER_RADIUS);
    this.#selection = d3
      .select(node)
      .call(this.#zoom.on("zoom", () => this.#scheduleRender()))
      .on("pointermove", (event) => event.buttons || focusAtPointer(event))
      .on("pointerleave", (event) => event.pointerType === "touch" || this.#setFocusedPoint(null))
      .on("blur", () => this.#setFocusedPoint(null))
      .on("pointerdown", () => clearTimeout(this.#clickTimer))
      .on("click", (event) => {
        const point = focusAtPointer(event);
        if (event.detail > 1) return; // A double click only zooms.
        this.#clickTimer = setTimeout(() => this.#selectPoint(point), DOUBLE_CLICK_MILLISECONDS);
      })
      .on("keydown", (event) => this.#handleKeyDown(event));
    new ResizeObserver(() => this.#scheduleRender()).observe(node);
  }

  /** @param {object} changes `layers`, or any of the fields of the scene in `drawOverlay`. */
  updateScene(changes) {
    Object.assign(this.#scene, changes);
    if (changes.layers) this.#focusedPoint = null;
    this.#scheduleRender();
  }

  /**
   * Fit the viewport to the points.
   * @param {boolean} [includeFarPoints] Whether the viewport must also contain `farPoints`.
   */
  resetZoom(includeFarPoints = false) {
    const layers = this.#scene.layers.filter(({ xs }) => xs.length);
    const [xFences, yFences] = layers.length ? computeFences([layers[0].xs, layers[0].ys]) : [];
    let [left, right, bottom, top] = [Infinity, -Infinity, Infinity, -Infinity];
    this.farPoints = [];
    for (const { xs, ys } of layers) {
      for (let i = 0; i < xs.length; i++) {
        const isFar = !isInRange(xs[i], xFences) || !isInRange(ys[i], yFences);
        if (isFar) this.farPoints.push([xs[i], ys[i]]);
        if (isFar && !includeFarPoints) continue;
        [left, right] = [Math.min(left, xs[i]), Math.max(right, xs[i])];
        [bottom, top] = [Math.min(bottom, ys[i]), Math.max(top, ys[i])];
      }
    }
    if (layers.length) {
      this.#bounds = [
        [left, right],
        [bottom, top],
      ];
    }
    this.#focusedPoint = null;
    this.#selection.call(this.#zoom.transform, d3.zoomIdentity);
  }

  get hasHighlightedFarPoint() {
    const farPointKeys = new Set(this.farPoints.map(String));
    return this.#scene.highlightedPoints.some((point) => farPointKeys.has(String(point)));
  }

  /** The width and height in CSS pixels. */
  get size() {
    return [this.#node.clientWidth, this.#node.clientHeight];
  }

  /**
   * @param {number} pixelRatio Canvas pixels per CSS pixel.
   * @returns {HTMLCanvasElement[]} The redrawn canvases, the bottom one first.
   */
  renderCanvases(pixelRatio) {
    return [this.#renderMarkers(pixelRatio), this.#renderOverlay(pixelRatio)];
  }

  /** New x and y scales from data coordinates to CSS pixels, at the current zoom. */
  get #scales() {
    const size = this.size;
    const unitsPerPixel = d3.max(
      this.#bounds,
      ([low, high], axis) => (high - low) / (size[axis] - INITIAL_MARGINS[axis]),
    );
    const [xDomain, yDomain] = this.#bounds.map(([low, high], axis) =>
      [-1, 1].map((sign) => (low + high + sign * (unitsPerPixel || 1) * size[axis]) / 2),
    );
    const transform = d3.zoomTransform(this.#node);
    return [
      transform.rescaleX(d3.scaleLinear(xDomain, [0, size[0]])),
      transform.rescaleY(d3.scaleLinear(yDomain, [size[1], 0])),
    ];
  }

  #scheduleRender() {
    cancelAnimationFrame(this.#animationFrameId);
    this.#animationFrameId = requestAnimationFrame(() => {
      if (!this.size.every(Boolean)) return;
      const isLarge = d3.sum(this.#scene.layers, ({ xs }) => xs.length) > MAX_SUPERSAMPLED_POINTS;
      this.#renderMarkers(isLarge ? Math.min(devicePixelRatio, 2) : 2);
      this.#renderOverlay(devicePixelRatio);
      this.#setFocusedPoint(this.#focusedPoint);
    });
  }

  #resizeCanvas(selector, pixelRatio) {
    const canvas = $(selector, this.#node);
    const [width, height] = this.size.map((length) => Math.ceil(length * pixelRatio));
    if (canvas.width !== width || canvas.height !== height) {
      Object.assign(canvas, { width, height });
    }
    return canvas;
  }

  #renderMarkers(pixelRatio) {
    const canvas = this.#resizeCanvas(".markers", pixelRatio);
    const { width, height } = canvas;
    if (this.#image?.width !== width || this.#image.height !== height) {
      this.#image = new ImageData(width, height);
    }
    this.#image.data.fill(0);
    const [xScale, yScale] = this.#scales;
    const imageScales = [xScale.range([0, width]), yScale.range([height, 0])];
    const zoomLevel = d3.zoomTransform(this.#node).k;
    for (const layer of this.#scene.layers) {
      // The radius is proportional to the mean spacing, so a layer covers a roughly constant area.
      const spacing = (Math.sqrt((width * height) / layer.xs.length) * zoomLevel) / pixelRatio;
      const baseRadius = Math.min(Math.max(spacing / 6, MIN_MARKER_RADIUS), MAX_MARKER_RADIUS);
      for (const style of layer.styles) {
        const radius = (baseRadius + style.extraRadius) * pixelRatio;
        drawMarkers(this.#image, layer, imageScales, { ...style, radius });
      }
    }
    canvas.getContext("2d").putImageData(this.#image, 0, 0);
    return canvas;
  }

  #renderOverlay(pixelRatio) {
    const canvas = this.#resizeCanvas(".overlay", pixelRatio);
    const context = canvas.getContext("2d");
    const { color: foreground, backgroundColor: background } = getComputedStyle(this.#node);
    context.reset();
    context.scale(pixelRatio, pixelRatio);
    const farPoints = this.farPoints.slice(0, MAX_EDGE_ARROWS);
    drawOverlay(context, this.#scales, { ...this.#scene, farPoints, foreground, background });
    return canvas;
  }

  #getPixelPosition({ layer, index }) {
    const [xScale, yScale] = this.#scales;
    return [xScale(layer.xs[index]), yScale(layer.ys[index])];
  }

  /**
   * Return the point nearest to a pixel position, or null if none is within `maxDistance` pixels.
   * `acceptOffset(dx, dy)` can reject a point by its pixel offset from that position.
   */
  #findNearestPoint([pixelX, pixelY], maxDistance, acceptOffset) {
    const [xScale, yScale] = this.#scales;
    const [x, y] = [xScale.invert(pixelX), yScale.invert(pixelY)];
    const pixelsPerUnit = xScale.range()[1] / (xScale.domain()[1] - xScale.domain()[0]);
    let [nearestPoint, minSquaredDistance] = [null, maxDistance ** 2];
    for (const layer of this.#scene.layers) {
      const { xs, ys } = layer;
      for (let index = 0; index < xs.length; index++) {
        const dx = (xs[index] - x) * pixelsPerUnit;
        const dy = (y - ys[index]) * pixelsPerUnit;
        const squaredDistance = dx * dx + dy * dy;
        if (squaredDistance <= minSquaredDistance && (!acceptOffset || acceptOffset(dx, dy))) {
          [nearestPoint, minSquaredDistance] = [{ layer, index }, squaredDistance];
        }
      }
    }
    return nearestPoint;
  }

  #focusNearestPoint(pixelPosition, maxDistance) {
    this.#setFocusedPoint(this.#findNearestPoint(pixelPosition, maxDistance));
    return this.#focusedPoint;
  }

  #setFocusedPoint(point) {
    this.#focusedPoint = point;
    const focusRing = this.#selection.select(".focus-ring").property("hidden", !point);
    const tooltip = this.#selection.select(".tooltip");
    const text = point?.layer.formatTooltip(point.index) ?? "";
    if (tooltip.text() !== text) tooltip.text(text);
    if (!point) return;
    const [[x, y], [width, height]] = [this.#getPixelPosition(point), this.size];
    const shiftTowardCenter = (offset, length) =>
      offset < length / 2 ? "12px" : "calc(-100% - 12px)";
    const clampToViewport = (offset, length) => `${Math.min(Math.max(offset, 0), length)}px`;
    focusRing.style("left", `${x}px`).style("top", `${y}px`);
    tooltip.style("left", clampToViewport(x, width)).style("top", clampToViewport(y, height));
    tooltip.style("translate", `${shiftTowardCenter(x, width)} ${shiftTowardCenter(y, height)}`);
  }

  #selectPoint(point) {
    point?.layer.onSelect?.(point.index);
  }

  /** Focus a point at least one pixel further in a direction, and pan if it is out of view. */
  #moveFocus([directionX, directionY]) {
    const [x, y] = this.#getPixelPosition(this.#focusedPoint);
    const target = [x + ARROW_KEY_STEP * directionX, y + ARROW_KEY_STEP * directionY];
    const isAhead = (dx, dy) => ARROW_KEY_STEP + dx * directionX + dy * directionY >= 1;
    this.#setFocusedPoint(this.#findNearestPoint(target, Infinity, isAhead) ?? this.#focusedPoint);
    const isInViewport = (offset, axis) =>
      isInRange(offset, [HOVER_RADIUS, this.size[axis] - HOVER_RADIUS]);
    if (!this.#getPixelPosition(this.#focusedPoint).every(isInViewport)) this.#centerFocusedPoint();
  }

  #centerFocusedPoint() {
    const position = d3
      .zoomTransform(this.#node)
      .invert(this.#getPixelPosition(this.#focusedPoint));
    this.#selection.call(this.#zoom.translateTo, ...position);
  }

  #handleKeyDown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const direction = KEY_DIRECTIONS[event.key];
    const center = this.size.map((length) => length / 2);
    if (direction && event.shiftKey) {
      const panStep = (-2 * ARROW_KEY_STEP) / d3.zoomTransform(this.#node).k;
      this.#selection.call(this.#zoom.translateBy, direction[0] * panStep, direction[1] * panStep);
    } else if (direction) {
      if (this.#focusedPoint) this.#moveFocus(direction);
      else this.#focusNearestPoint(center, Infinity);
    } else if (["+", "=", "-"].includes(event.key)) {
      if (this.#focusedPoint) this.#centerFocusedPoint();
      this.#selection.call(this.#zoom.scaleBy, event.key === "-" ? 1 / ZOOM_FACTOR : ZOOM_FACTOR);
    } else if (["Enter", " "].includes(event.key)) {
      this.#selectPoint(this.#focusedPoint ?? this.#focusNearestPoint(center, Infinity));
    } else if (event.key === "Escape") {
      this.onEscape?.();
    } else {
      return;
    }
    event.preventDefault();
  }
}
