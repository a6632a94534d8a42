// The diagnostics card: warnings, the intrinsic dimension and the variance curves.

import { $, createElement, setChildren } from "../common/dom.js";
import { PALETTE } from "../plot/colors.js";
import { createLegendItem } from "../plot/legend.js";
import { createLineChart } from "../plot/line-chart.js";
import { createRemedyControls } from "./remedies.js";

const CHART_OPTIONS = { width: 326, height: 150, xTitle: "dimensions", formatY: d3.format("~%") };
const CURVE_NAMES = ["variance explained", "residual variance"];
const WARNING_TITLES = {
  disconnected: "Disconnected graph",
  short_circuits: "Short circuits",
  outliers: "Outliers",
  dominant_feature: "One feature dominates",
  too_few_points: "Too few points",
  not_flat: "Not flat",
  holes: "Holes",
  more_components: "Too few components",
};

/**
 * Fetch the model's diagnostics, and render them in `card`.
 * @param {ModelView} view
 * @param {HTMLElement} card
 * @param {EmbeddingCard} embeddingCard Highlights the rows that a warning names.
 */
export function initDiagnosticsCard(view, card, embeddingCard) {
  const container = $("#diagnostics-report", card);
  if (!view.hasTrainingData) {
    const hint =
      "A neural network has no neighbourhood graph. Open the model that it approximates.";
    setChildren(container, createElement("p", "hint", hint));
    return;
  }
  view.createTaskRunner(card)(async (signal) => {
    const report = await view.fetchResource("diagnostics", signal);
    const warnings = report.warnings.map((warning) =>
      createElement(
        "div",
        "warning",
        createElement("h3", "", WARNING_TITLES[warning.code] ?? warning.code),
        createElement("p", "", warning.message),
        createElement("p", "hint", warning.remedy),
        ...createRemedyControls(warning, view, embeddingCard),
      ),
    );
    const dimension = `${report.dimension_inflated ? "perhaps " : ""}${report.intrinsic_dimension}`;
    setChildren(
      container,
      ...(warnings.length ? warnings : [createElement("p", "success", "No warnings.")]),
      createElement("p", "", "Intrinsic dimension: ", createElement("strong", "", dimension)),
      createElement("p", "hint", report.dimension_note),
      ...createVarianceChart(report),
    );
  });
}

/** Return the legend and the chart of the cumulative explained and the residual variance. */
function createVarianceChart({
  explained_variance_ratio: ratios,
  residual_variance,
  n_components,
}) {
  const dimensions = d3
    .ticks(1, ratios.length, Math.min(ratios.length, 10))
    .filter(Number.isInteger);
  const chart = createLineChart([[...d3.cumsum(ratios)], residual_variance], {
    ...CHART_OPTIONS,
    ariaLabel: `${CURVE_NAMES.join(" and ")} by dimension`,
    xTicks: dimensions.map((dimension) => [dimension, dimension]),
    referenceLine: [n_components, "kept"],
  });
  const legendItems = CURVE_NAMES.map((text, i) => createLegendItem({ text, fill: PALETTE[i] }));
  return [createElement("ul", "legend", ...legendItems), chart];
}
