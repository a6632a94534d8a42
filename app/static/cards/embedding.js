// The embedding card: the training points, any new points, and optionally a second version's plot.

import { downloadFile } from "../common/activity.js";
import { buildResourcePath } from "../common/api.js";
import { $, createElement, scrollToElement, setChildren, setOptions } from "../common/dom.js";
import { saveBlob } from "../common/files.js";
import { formatCount, formatFeatureName, formatFileName, formatInteger } from "../common/format.js";
import {
  PALETTE,
  createColorScale,
  darkModeQuery,
  getThemeColors,
  toFloat64Array,
} from "../plot/colors.js";
import { createNewPointLayers, createTrainingLayer } from "../plot/layers.js";
import { createLegendItem } from "../plot/legend.js";
import { HIGHLIGHT_COLOR } from "../plot/overlay.js";
import { renderPng } from "../plot/png.js";
import { ScatterPlot } from "../plot/scatter-plot.js";

const MAX_MENU_FEATURES = 2000;
// With more features, such as pixels, the first one is too uninformative to be the default color.
const MAX_FEATURES_FOR_DEFAULT_COLOR = 15;
// A color key is one of these, or a feature's index as a string.
const [LABEL, PREDICTION, NONE] = ["label", "prediction", "none"];
const AXIS_MENU_IDS = ["x-axis", "y-axis"];

/**
 * Controls the scatter plots, their axis and color menus, and their legend. It dispatches:
 * - `pointselect`, whose `detail` is a training point's index in the plotted sample;
 * - `newpointselect`, whose `detail` is `{newPoints, rowIndex}`;
 * - `newpointschange`, when the new points are replaced or removed;
 * - `escape`, when the user presses Escape on the plot.
 */
export class EmbeddingCard extends EventTarget {
  #card;
  #runTask;
  #panels; // {view, plot, trainingData, colorColumn}: the selected version, then the compared one.
  #comparisonPlot;
  #newPoints;
  #coloring = { key: NONE }; // {key, scale, title} of the displayed colors.
  #requestedColorKey; // Differs from #coloring.key while its values are loading.
  #layerLegendEntries = [];
  #interpolationPath = [];
  #highlight = null; // {points, legendText}
  #neighborLinks = [];
  #includesFarPoints = false;

  /**
   * @param {ModelView} view
   * @param {HTMLElement} card
   */
  constructor(view, card) {
    super();
    const { model, signal } = view;
    this.#card = card;
    this.#runTask = view.createTaskRunner(card);
    const [plot, comparisonPlot] = [...card.querySelectorAll(".plot")].map(
      (node) => new ScatterPlot(node),
    );
    this.#panels = [{ view, plot }];
    this.#comparisonPlot = comparisonPlot;
    plot.onEscape = () => {
      this.#setHighlight(null);
      this.#dispatch("escape");
    };
    darkModeQuery.addEventListener("change", () => this.#renderPlots(), { signal });
    view.addEventListener("versionschange", () => this.#renderCaptions());
    for (const id of AXIS_MENU_IDS) {
      this.#getElement(id).onchange = () => this.#renderPlots({ resetZoom: true });
    }
    this.#getElement("reset-view").onclick = () => this.#resetZoom(false);
    this.#getElement("toggle-far-points").onclick = () => this.#resetZoom(!this.#includesFarPoints);
    this.#getElement("color").onchange = ({ target }) => this.#loadAndColor(target.value);
    this.#getElement("download-image").onclick = async () =>
      saveBlob(await this.#exportPng(), formatFileName(model, ".png"));
    this.#getElement("download-embedding").hidden = !view.hasTrainingData;
    this.#getElement("download-embedding").onclick = () =>
      downloadFile(
        buildResourcePath(model, "training/embedding"),
        formatFileName(model, "-embedding.csv"),
      );
    this.#updateAxisMenus(model.n_components);
    this.#loadAndColor();
  }

  /**
   * Plot new points over the training points, colored by their predictions if they have any.
   * @param {?NewPoints} newPoints Null removes them.
   */
  setNewPoints(newPoints) {
    const onSelect = (rowIndex) => this.#dispatch("newpointselect", { newPoints, rowIndex });
    this.#newPoints = newPoints && { ...newPoints, onSelect };
    this.#dispatch("newpointschange");
    const colorKey = this.#requestedColorKey === PREDICTION ? undefined : this.#requestedColorKey;
    if (this.#coloring.key === PREDICTION) this.#coloring = { key: NONE };
    this.#renderPlots({ resetZoom: true });
    if (newPoints) scrollToElement(this.#getElement("panels"));
    return this.#loadAndColor(newPoints?.prediction ? PREDICTION : colorKey);
  }

  /** Show the cursor and the keyboard hint for selecting points. */
  enableSelection() {
    this.#card.classList.add("selectable");
  }

  /** @param {number[][]} embeddings The points of the path to draw, in order. */
  setInterpolationPath(embeddings) {
    this.#interpolationPath = embeddings;
    this.#renderOverlay();
  }

  /**
   * Draw a line from a point to each of its neighbors that is in the plotted sample.
   * @param {?number[]} origin The point's embedding.
   * @param {number[]} rows The neighbors' rows in the training data. If empty, the lines are removed.
   */
  setNeighbors(origin, rows) {
    this.#neighborLinks = this.#getRowCoordinates(rows).map((neighbor) => [origin, neighbor]);
    this.#renderOverlay();
  }

  /**
   * Circle the rows of the training data that are in the plotted sample, and count them in the legend.
   * @param {number[]} rows
   * @param {string} note Follows the count.
   */
  highlightRows(rows, note) {
    const points = this.#getRowCoordinates(rows);
    const omittedCount = new Set(rows).size - points.length;
    const notes = [note, omittedCount > 0 && `${omittedCount} more not in the plotted sample`];
    const legendText = [formatCount(points.length, "circled row"), ...notes].filter(Boolean);
    this.#setHighlight({ points, legendText: legendText.join("; ") });
    this.#resetZoom(this.#panels[0].plot.hasHighlightedFarPoint);
    scrollToElement(this.#getElement("legend"));
    scrollToElement(this.#getElement("panels"));
  }

  /** The number of the version that is plotted beside this one, if any. */
  get comparedVersion() {
    return this.#panels[1]?.view.model.version;
  }

  /** @param {?ModelView} view Another version to plot beside this one. Null removes it. */
  setComparedView(view) {
    this.#panels = [this.#panels[0], ...(view ? [{ view, plot: this.#comparisonPlot }] : [])];
    this.#getElement("panels").classList.toggle("side-by-side", Boolean(view));
    this.#renderPlots({ resetZoom: true });
    scrollToElement(this.#getElement("panels"));
    return this.#loadAndColor(this.#requestedColorKey);
  }

  /**
   * @param {number} index An index into the plotted sample.
   * @returns {number[]} The embedding of that training point.
   */
  getCoordinates(index) {
    return this.#panels[0].trainingData.components.map((component) => component[index]);
  }

  #getRowCoordinates(rows) {
    const rowSet = new Set(rows);
    const plottedRows = this.#panels[0].trainingData?.rows ?? [];
    return plottedRows.flatMap((row, index) =>
      rowSet.has(row) ? [this.getCoordinates(index)] : [],
    );
  }

  #setHighlight(highlight) {
    this.#highlight = highlight;
    this.#renderLegend();
    this.#renderOverlay();
  }

  #dispatch(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }

  #getElement(id) {
    return $(`#${id}`, this.#card);
  }

  /** The indices of the components on the x and y axes. */
  get #axes() {
    return AXIS_MENU_IDS.map((id) => Number(this.#getElement(id).value));
  }

  /**
   * Fetch any missing plot data, and color the points by `requestedKey` or the default key.
   * After a failure, the color menu reverts to the key that is still displayed.
   */
  #loadAndColor(requestedKey) {
    return this.#runTask(async (signal) => {
      const panels = this.#panels;
      this.#requestedColorKey = requestedKey;
      try {
        for (const panel of panels.filter(({ trainingData }) => trainingData === undefined)) {
          panel.trainingData = await panel.view.fetchTrainingData();
          if (panel === panels[0] && panel.trainingData) {
            this.#updateAxisMenus(panel.trainingData.components.length);
          }
          this.#renderPlots({ resetZoom: true });
        }
        signal.throwIfAborted();
        const key = (this.#requestedColorKey = requestedKey ?? this.#chooseDefaultColorKey());
        this.#updateColorMenu(key);
        const { model } = panels[0].view;
        const panelColumns = await Promise.all(
          panels.map((panel) => fetchColorColumn(panel, key, model, signal)),
        );
        signal.throwIfAborted();
        panels.forEach((panel, i) => (panel.colorColumn = panelColumns[i]));
        const columns =
          key === PREDICTION ? [this.#newPoints.prediction] : panelColumns.filter(Boolean);
        this.#coloring = {
          key,
          title: columns[0]?.title,
          scale: columns[0] && createColorScale(columns),
        };
        this.#renderPlots();
      } finally {
        if (!signal.aborted) this.#updateColorMenu((this.#requestedColorKey = this.#coloring.key));
      }
    });
  }

  #chooseDefaultColorKey() {
    const [{ view, trainingData }] = this.#panels;
    if (trainingData?.labels) return LABEL;
    const hasFewFeatures = view.model.n_features <= MAX_FEATURES_FOR_DEFAULT_COLOR;
    return trainingData?.has_points && hasFewFeatures ? "0" : NONE;
  }

  #updateAxisMenus(componentCount) {
    const options = d3.range(componentCount).map((i) => [`isomap${i}`, i]);
    setOptions(this.#getElement("x-axis"), options, 0);
    setOptions(this.#getElement("y-axis"), componentCount > 1 ? options : [[NONE, 1]], 1);
  }

  #updateColorMenu(selectedKey) {
    const [{ view, trainingData }] = this.#panels;
    const featureCount = trainingData?.has_points
      ? Math.min(view.model.n_features, MAX_MENU_FEATURES)
      : 0;
    const options = [
      this.#newPoints?.prediction && [PREDICTION, PREDICTION],
      trainingData?.labels && [trainingData.label_name ?? LABEL, LABEL],
      ...d3.range(featureCount).map((index) => [formatFeatureName(view.model, index), index]),
      [NONE, NONE],
    ];
    setOptions(this.#getElement("color"), options.filter(Boolean), selectedKey);
  }

  #renderPlots({ resetZoom = false } = {}) {
    const axes = this.#axes;
    const { key, scale, title } = this.#coloring;
    const mutedColor = getThemeColors().muted;
    const axisTitles = AXIS_MENU_IDS.map((id) => this.#getElement(id).selectedOptions[0].text);
    const predictionColoring =
      key === PREDICTION ? { scale, column: this.#newPoints.prediction } : null;
    const newPointLayers = this.#newPoints
      ? createNewPointLayers(this.#newPoints, axes, predictionColoring)
      : [];
    this.#panels.forEach(({ plot, trainingData, colorColumn }, panelIndex) => {
      const isMainPanel = panelIndex === 0;
      const options = {
        coloring: scale && colorColumn && { scale, column: colorColumn },
        defaultColor: scale ? mutedColor : PALETTE[0],
        onSelect: (index) => isMainPanel && this.#dispatch("pointselect", index),
      };
      const layers = trainingData ? [createTrainingLayer(trainingData, axes, options)] : [];
      plot.updateScene({
        layers: isMainPanel ? [...layers, ...newPointLayers] : layers,
        axisTitles,
      });
    });
    this.#layerLegendEntries = [
      ...(scale ? [{ text: title }, ...scale.legendEntries] : []),
      ...(predictionColoring && this.#panels[0].trainingData
        ? [{ fill: mutedColor, text: "training" }]
        : []),
      ...newPointLayers.map(({ legendEntry }) => legendEntry),
    ];
    this.#renderCaptions();
    this.#renderLegend();
    this.#renderOverlay();
    if (resetZoom) this.#resetZoom(false);
  }

  #renderCaptions() {
    const figures = this.#card.querySelectorAll("figure");
    const activeVersion = this.#panels[0].view.model.active_version;
    this.#panels.forEach(({ view: { model }, trainingData }, index) => {
      const suffix = model.version === activeVersion ? " (active)" : "";
      $("figcaption", figures[index]).textContent = `Version ${model.version}${suffix}`;
      const [xText, yText] = this.#axes.map((axis) =>
        formatAxisFeatures(model, trainingData?.axis_features[axis] ?? []),
      );
      $(".x-features", figures[index]).textContent = xText && `${xText} →`;
      $(".y-features", figures[index]).textContent = yText && `↑ ${yText}`;
    });
  }

  get #legendEntries() {
    const highlightEntry = this.#highlight && {
      text: this.#highlight.legendText,
      fill: "transparent",
      outline: HIGHLIGHT_COLOR,
      onClear: () => this.#setHighlight(null),
    };
    return [...this.#layerLegendEntries, highlightEntry].filter(Boolean);
  }

  #renderLegend() {
    const items = this.#legendEntries.map(createLegendItem);
    setChildren(this.#getElement("legend"), ...items, this.#createSampleHint());
  }

  /** Return a legend item if the plot shows only some of the training points, or none. */
  #createSampleHint() {
    const [{ view, trainingData }] = this.#panels;
    if (!view.hasTrainingData) {
      const hint = "This model is a neural network, which stores no training points to plot.";
      return createElement("li", "hint", hint);
    }
    const sampleSize = trainingData?.rows.length;
    const isSample = sampleSize < view.model.n_samples;
    return isSample && createElement("li", "hint", `a sample of ${formatInteger(sampleSize)}`);
  }

  #renderOverlay() {
    const projectToAxes = (points) =>
      points.map((point) => this.#axes.map((axis) => point[axis] ?? 0));
    this.#panels[0].plot.updateScene({
      path: projectToAxes(this.#interpolationPath),
      highlightedPoints: projectToAxes(this.#highlight?.points ?? []),
      neighborLinks: this.#neighborLinks.map(projectToAxes),
    });
  }

  #resetZoom(includeFarPoints) {
    this.#includesFarPoints = includeFarPoints;
    for (const { plot } of this.#panels) plot.resetZoom(includeFarPoints);
    const farPointCount = d3.sum(this.#panels, ({ plot }) => plot.farPoints.length);
    const button = this.#getElement("toggle-far-points");
    button.hidden = !farPointCount;
    button.textContent = `${includeFarPoints ? "Hide" : "Show"} ${formatCount(farPointCount, "far point")}`;
  }

  #exportPng() {
    const panels = this.#panels.map(({ view: { model }, plot }) => ({
      title: `${model.name}, version ${model.version}`,
      plot,
    }));
    return renderPng(this.#card, panels, this.#legendEntries);
  }
}

/** Return text such as "higher mass (r=0.93), lower depth (r=−0.41)". */
function formatAxisFeatures(model, features) {
  const phrases = features.map(({ position, correlation, is_text }) => {
    const direction = is_text ? "varies with" : correlation > 0 ? "higher" : "lower";
    const strength = `${is_text ? "η" : "r"}=${d3.format(".2f")(correlation)}`;
    return `${direction} ${formatFeatureName(model, position)} (${strength})`;
  });
  return phrases.join(", ");
}

/**
 * Fetch a panel's ColorColumn for `colorKey`, or null if it has none. A feature's key is its index
 * in `selectedModel`; it is matched by name, as another version may order its features differently.
 */
async function fetchColorColumn({ view, trainingData }, colorKey, selectedModel, signal) {
  if (!trainingData || colorKey === NONE || colorKey === PREDICTION) return null;
  if (colorKey === LABEL) {
    const { labels: strings, label_values: values, label_name: title } = trainingData;
    return strings && { title: title ?? LABEL, strings, numbers: values && toFloat64Array(values) };
  }
  const title = formatFeatureName(selectedModel, colorKey);
  const featureIndex = d3
    .range(view.model.n_features)
    .find((i) => formatFeatureName(view.model, i) === title);
  if (featureIndex === undefined || !trainingData.has_points) return null;
  const { values } = await view.fetchResource(`training/features/${featureIndex}`, signal);
  const hasStrings = values.some((value) => typeof value === "string");
  return hasStrings ? { title, strings: values } : { title, numbers: toFloat64Array(values) };
}
