// The interpolation card: the path between two training points, as line charts or as images.

import { requestJson } from "../common/api.js";
import { $, createButton, createElement, scrollToElement, setChildren } from "../common/dom.js";
import { formatFeatureName, formatList, formatRowName } from "../common/format.js";
import { createLineChart } from "../plot/line-chart.js";

const STEP_COUNT = 12;
const INITIAL_CHART_COUNT = 12;
const CHART_COUNT_INCREMENT = 48;
const CHART_SIZE = { width: 200, height: 96 };
// A square number of features can be displayed as an image. These are side lengths in pixels.
const MIN_IMAGE_SIDE = 4;
const MIN_SIDE_FOR_IMAGE_DEFAULT = 8; // Applies only to features without names.
const INITIAL_HINT = "Select two training points on the plot to interpolate between them.";

/**
 * Let the user select two training points, and render the path between them in `card`.
 * @param {ModelView} view
 * @param {HTMLElement} card
 * @param {EmbeddingCard} embeddingCard Reports the selected points, and draws the path.
 */
export function initInterpolationCard(view, card, embeddingCard) {
  const { model } = view;
  const runTask = view.createTaskRunner(card);
  const imageSide = Math.sqrt(model.n_features);
  const isSquare = Number.isInteger(imageSide);
  const displayMenu = $("#path-display", card);
  let selectedIndices = [];
  let pathPoints;

  const updateCard = (hint, points) => {
    pathPoints = points;
    $(".hint", card).textContent = hint;
    $("#clear-selection", card).hidden = !selectedIndices.length;
    displayMenu.parentNode.hidden = !pathPoints || !isSquare || imageSide < MIN_IMAGE_SIDE;
    renderPath();
  };
  const renderPath = () => {
    const content =
      pathPoints &&
      (displayMenu.value === "images"
        ? createImages(pathPoints, imageSide)
        : createFeatureCharts(pathPoints, model));
    setChildren($("#interpolation-path", card), content);
  };
  const setSelection = (trainingData, indices) =>
    runTask(async (signal) => {
      selectedIndices = indices;
      embeddingCard.setInterpolationPath(
        indices.map((index) => embeddingCard.getCoordinates(index)),
      );
      const [startName, endName] = indices.map((index) => formatRowName(trainingData, index));
      if (!startName) return updateCard(INITIAL_HINT);
      if (!endName) return updateCard(`From ${startName}. Now select the end point.`);
      const hint = `From A, ${startName}, to B, ${endName}.`;
      updateCard(hint);
      const requests = indices.map((index) =>
        view.fetchResource(`training/points/${index}`, signal),
      );
      const [start, end] = (await Promise.all(requests)).map(({ values }) => values);
      const body = { model: model.name, version: model.version, start, end, steps: STEP_COUNT };
      const path = await requestJson("interpolate", { body, signal });
      embeddingCard.setInterpolationPath(path.embeddings);
      updateCard(hint, path.points);
      scrollToElement(card);
    });

  const isLikelyImage = !model.feature_names && isSquare && imageSide >= MIN_SIDE_FOR_IMAGE_DEFAULT;
  displayMenu.value = isLikelyImage ? "images" : "lines";
  displayMenu.onchange = renderPath;
  runTask(async () => {
    const trainingData = await view.fetchTrainingData();
    if (!trainingData?.has_points) {
      return updateCard(`This model cannot interpolate: ${explainMissingPoints(view)}.`);
    }
    embeddingCard.addEventListener("pointselect", ({ detail: index }) => {
      const isEndPoint = selectedIndices.length === 1 && selectedIndices[0] !== index;
      setSelection(trainingData, isEndPoint ? [...selectedIndices, index] : [index]);
    });
    const clearSelection = () => setSelection(trainingData, []);
    for (const type of ["escape", "newpointselect"]) {
      embeddingCard.addEventListener(type, clearSelection);
    }
    $("#clear-selection", card).onclick = clearSelection;
    updateCard(INITIAL_HINT);
  });
}

function explainMissingPoints({ model, hasTrainingData }) {
  if (!hasTrainingData) return "it stores no training points";
  if (model.metric === "precomputed") return "it was fitted on distances, not on features";
  return "its training data is too large for this page, so call POST /interpolate";
}

/** Render each point as a grayscale image. The two end points set the range of the scale. */
function createImages(points, side) {
  const grayScale = d3.scaleLinear(d3.extent([...points[0], ...points.at(-1)]), [0, 255]);
  const canvases = points.map((point, step) => {
    const canvas = Object.assign(createElement("canvas"), { width: side, height: side });
    Object.assign(canvas, { role: "img", ariaLabel: `Step ${step + 1}` });
    const rgba = Uint8ClampedArray.from(
      point.map(grayScale).flatMap((gray) => [gray, gray, gray, 255]),
    );
    canvas.getContext("2d").putImageData(new ImageData(rgba, side), 0, 0);
    return canvas;
  });
  return createElement("div", "frames", ...canvases);
}

/** Chart up to `chartCount` features. If there are many, they are sorted by standard deviation. */
function createFeatureCharts(points, model, chartCount = INITIAL_CHART_COUNT) {
  const features = d3
    .transpose(points)
    .map((values, i) => ({ name: formatFeatureName(model, i), values }));
  const varying = features.filter(({ values }) => new Set(values).size > 1);
  const constant = features.filter(({ values }) => new Set(values).size === 1);
  if (varying.length > INITIAL_CHART_COUNT) {
    // A categorical feature has no standard deviation, and sorts first.
    for (const feature of varying) feature.std = d3.deviation(feature.values) ?? Infinity;
    varying.sort((a, b) => d3.descending(a.std, b.std));
  }
  const omitted = varying.slice(chartCount);
  const formatNames = (subset) => formatList(subset.map(({ name }) => name));
  const showMoreCharts = () =>
    container.replaceWith(createFeatureCharts(points, model, chartCount + CHART_COUNT_INCREMENT));
  const container = createElement(
    "div",
    "stack",
    createElement(
      "div",
      "small-multiples",
      ...varying.slice(0, chartCount).map(createFeatureChart),
    ),
    constant.length > 0 &&
      createElement("p", "hint", `Omitted, as they do not change: ${formatNames(constant)}.`),
    omitted.length > 0 &&
      createElement(
        "div",
        "toolbar",
        createElement("p", "hint grow", `Omitted, as they change less: ${formatNames(omitted)}.`),
        createButton("Show more", showMoreCharts),
      ),
  );
  return container;
}

/** Return a line chart, or for a categorical feature the sequence of its categories. */
function createFeatureChart({ name, values }) {
  const xTicks = [
    [1, "A"],
    [STEP_COUNT, "B"],
  ];
  const content = values.some((value) => typeof value === "string")
    ? createElement("p", "hint", values.filter((value, i) => value !== values[i - 1]).join(" → "))
    : createLineChart([values], { ...CHART_SIZE, xTicks, ariaLabel: `${name} from A to B` });
  return createElement("figure", "", createElement("figcaption", "", name), content);
}
