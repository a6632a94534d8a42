// The card that embeds a table of new points, predicts for them, and downloads the result.
//
// It requests CSV, which includes the file's non-feature columns. So tooltips can show the rows'
// ids, and the download is the same response that is plotted.

import { buildFormData, requestBlob } from "../common/api.js";
import { $, createElement, setChildren } from "../common/dom.js";
import {
  assertFilesUnchanged,
  getFileStem,
  hasOptionalHeader,
  openFileDialog,
  saveBlob,
} from "../common/files.js";
import { formatCount, formatInteger, formatNumber } from "../common/format.js";
import { isNovel } from "../plot/layers.js";

const MAX_TOOLTIP_COLUMNS = 3;
const MAX_LISTED_ROWS = 20;
const ORDINAL_SUFFIXES = { one: "st", two: "nd", few: "rd", other: "th" };
const ordinalRules = new Intl.PluralRules("en", { type: "ordinal" });

/**
 * Embed each table that is dropped on `card`, chosen in it, or passed to `card.handleFiles`.
 * @param {ModelView} view
 * @param {HTMLElement} card
 * @param {EmbeddingCard} embeddingCard Plots the new points.
 */
export function initNewPointsCard(view, card, embeddingCard) {
  const { model } = view;
  const selectFile = () => openFileDialog(card.handleFiles);
  const runTask = view.createTaskRunner(card, { onReselectFile: selectFile });
  const resultPanel = $("#points-result", card);
  const headerMenu = $("#points-header", card);
  const clearPoints = () => {
    if (!resultPanel.hidden) embeddingCard.setNewPoints(null);
    resultPanel.hidden = headerMenu.parentNode.hidden = true;
  };
  if (model.prediction) $("h2", card).textContent = "Embed and predict new points";
  $(".drop-button", card).onclick = selectFile;
  $("#clear-points", card).onclick = () => runTask(clearPoints);
  card.handleFiles = ([file, ...extraFiles], header = "") =>
    runTask(async (signal) => {
      clearPoints();
      card.focus({ preventScroll: true });
      if (extraFiles.length) throw new Error("Select one table at a time.");
      headerMenu.value = header;
      headerMenu.onchange = () => card.handleFiles([file], headerMenu.value);
      const sendFile = (route, fields, options) =>
        postTable(route, model, file, { header, ...fields }, options);
      const csv = await requestEmbeddings(model, sendFile, signal).catch((error) => {
        // A 422 can mean that the first row is ambiguous, which the `header` option resolves.
        if (error.status === 422) headerMenu.parentNode.hidden = !hasOptionalHeader(file);
        throw error;
      });
      const table = d3.csvParseRows(await csv.text());
      const idName = (await view.fetchTrainingData().catch(() => null))?.id_name;
      signal.throwIfAborted();
      const newPoints = parseNewPoints(table, model, file, idName);
      const { embeddedRows, failedRows, novelty } = newPoints;
      const counts = [
        formatCount(embeddedRows.length, "point"),
        novelty && `${formatInteger(d3.sum(embeddedRows, (row) => isNovel(novelty[row])))} novel`,
        failedRows.length > 0 && `${formatInteger(failedRows.length)} not embedded`,
      ];
      $("[role=status]", resultPanel).textContent =
        `${file.name}: ${counts.filter(Boolean).join(", ")}`;
      renderFailedRows($("#failed-rows", resultPanel), newPoints, model);
      $("#novelty-hint", resultPanel).hidden = !novelty;
      $("#no-novelty-hint", resultPanel).hidden = Boolean(novelty);
      $("#download-points", resultPanel).onclick = () =>
        runTask(async () => {
          await assertFilesUnchanged([file]);
          saveBlob(csv, `${getFileStem(file)}-embedded.csv`);
        });
      resultPanel.hidden = false;
      embeddingCard.setNewPoints({ ...newPoints, sendFile });
    });
}

/** Post `file` to `route`. A row that has no embedding does not fail the request. */
function postTable(route, { name, version }, file, fields, options) {
  const body = buildFormData([file], { model: name, version, partial: true, ...fields });
  return requestBlob(route, { body, ...options });
}

/** Call /predict if the model has a predictor, and otherwise /embed. */
function requestEmbeddings({ spacing, prediction }, sendFile, signal) {
  const fields = {
    novelty: Boolean(spacing),
    ...(prediction && { embeddings: true, probabilities: prediction.has_probabilities }),
  };
  return sendFile(prediction ? "predict" : "embed", fields, { accept: "text/csv", signal });
}

function renderFailedRows(container, { failedRows, describeRow }, { radius }) {
  const cause = radius
    ? `No training point is within the model's radius, ${formatNumber(radius)}, of these rows:`
    : "These rows are too far from the training data, or a step of the model is undefined for them:";
  const lines = failedRows.slice(0, MAX_LISTED_ROWS).map((row) => describeRow(row).join(", "));
  const omittedCount = failedRows.length - lines.length;
  if (omittedCount) lines.push(`${formatInteger(omittedCount)} more; see Download CSV`);
  const items = lines.map((line) => createElement("li", "", line));
  container.hidden = !failedRows.length;
  setChildren(container, createElement("p", "", cause), createElement("ul", "", ...items));
}

/**
 * Convert the response to NewPoints. Its columns are, in order: the file's non-feature columns, the
 * components, any predictions, and novelty.
 */
function parseNewPoints([columnNames, ...rows], model, file, idName) {
  const parseColumn = (index) => Float64Array.from(rows, (row) => parseFloat(row[index]));
  const firstComponentIndex = columnNames.indexOf("isomap0");
  const components = d3.range(model.n_components).map((i) => parseColumn(firstComponentIndex + i));
  const novelty = model.spacing ? parseColumn(columnNames.length - 1) : null;
  const predictionIndex = firstComponentIndex + model.n_components;
  const isRegression = model.prediction?.task === "regression";
  const prediction = model.prediction && {
    title: columnNames[predictionIndex],
    ...(isRegression
      ? { numbers: parseColumn(predictionIndex) }
      : { strings: rows.map((row) => row[predictionIndex]) }),
  };
  const tooltipColumns = d3
    .sort(d3.range(firstComponentIndex), (i) => columnNames[i] !== idName)
    .slice(0, MAX_TOOLTIP_COLUMNS);
  const formatPrediction = (rowIndex) =>
    isRegression ? formatNumber(prediction.numbers[rowIndex]) : prediction.strings[rowIndex];
  const describeRow = (rowIndex) => [
    `${formatOrdinal(rowIndex + 1)} row of ${file.name}`,
    ...tooltipColumns.map((i) => `${columnNames[i]}: ${rows[rowIndex][i]}`),
  ];
  const getTooltipLines = (rowIndex) => [
    ...describeRow(rowIndex),
    prediction && `${prediction.title}: ${formatPrediction(rowIndex)}`,
  ];
  const isEmbedded = (row) => components.every((values) => Number.isFinite(values[row]));
  return {
    embeddedRows: d3.range(rows.length).filter(isEmbedded),
    failedRows: d3.range(rows.length).filter((row) => !isEmbedded(row)),
    components,
    novelty,
    prediction,
    describeRow,
    getTooltipLines,
  };
}

const formatOrdinal = (number) =>
  formatInteger(number) + ORDINAL_SUFFIXES[ordinalRules.select(number)];
