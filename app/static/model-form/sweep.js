// The result of a sweep: the recommended value, and a table with one column for each trial.

import { $, createElement, setChildren } from "../common/dom.js";
import { formatInteger } from "../common/format.js";

const METRIC_ROWS = [
  ["Connected components", (trial) => formatInteger(trial.parts)],
  ["Short circuits", (trial) => formatInteger(trial.short_circuits)],
  ["Residual variance", (trial) => d3.format(".2%")(trial.residual_variance)],
];

/**
 * @param {"n_neighbors" | "radius"} parameter
 * @returns {string} Its name in the page.
 */
export const formatSizeName = (parameter) => (parameter === "radius" ? "Radius" : "Neighbours");

/**
 * @param {HTMLElement} container
 * @param {object} result The `result` of a sweep job.
 * @param {?HTMLElement} conclusion A statement or a button, shown above the reason.
 */
export function renderSweepResult(container, { over, trials, recommended, reason }, conclusion) {
  const title = formatSizeName(over);
  const rows = [[title, (trial) => trial.value], ...METRIC_ROWS].map(([header, formatCell]) => {
    const cells = trials.map((trial) =>
      createElement("td", trial.value === recommended && "recommended", formatCell(trial)),
    );
    return createElement("tr", "", createElement("th", "", header), ...cells);
  });
  const table = createElement("table", "trials", createElement("tbody", "", ...rows));
  setChildren(
    container,
    conclusion && createElement("div", "toolbar", conclusion),
    createElement("p", "", reason),
    createElement("div", "scrollable", table),
  );
  const overflow =
    $(".recommended", table).getBoundingClientRect().right -
    container.getBoundingClientRect().right;
  table.parentNode.scrollLeft = overflow + 1; // Show the recommended column in a narrow card.
}
