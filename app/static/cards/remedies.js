// The remedies for a diagnostics warning. Each refit stages a version, and never activates it.

import { runTransfer } from "../common/activity.js";
import { buildFormData, buildModelPath, requestJson } from "../common/api.js";
import { copyText, createButton, createElement } from "../common/dom.js";
import { openFileDialog } from "../common/files.js";
import { formatCount } from "../common/format.js";
import { trackJob } from "../model-form/jobs.js";
import { renderSweepResult } from "../model-form/sweep.js";

const WARNINGS_WITH_SWEEP = ["disconnected", "short_circuits"];
const MAX_WARNING_ROWS = 100; // The service lists no more rows in a warning.
const INPUT_COMMENT = "# X is the Isomap's input, after any scaling.";

// Functions of the model by warning code, for the remedies that use a method other than Isomap.
const SNIPPET_BUILDERS = {
  too_few_points: ({ n_components }) =>
    `from sklearn.decomposition import PCA\nPCA(${n_components}).fit_transform(X)`,
  holes: ({ n_neighbors, n_components }) =>
    "from sklearn.manifold import LocallyLinearEmbedding\nLocallyLinearEmbedding(" +
    formatKeywordArguments({
      method: "ltsa",
      n_neighbors: Math.max(n_neighbors ?? 10, n_components),
      n_components,
    }) +
    ").fit_transform(X)",
};

/**
 * @param {object} warning A warning from `GET /models/{name}/diagnostics`.
 * @param {ModelView} view
 * @param {EmbeddingCard} embeddingCard Highlights the warning's rows.
 * @returns {Array} The elements to show below the warning. One that does not apply is falsy.
 */
export function createRemedyControls(warning, view, embeddingCard) {
  const { model } = view;
  const { options, rows, code, needs_more_rows } = warning;
  const hasOptions = Object.keys(options).length > 0;
  const hasPoints = model.metric !== "precomputed";
  const sweepPanel = createElement("div", "stack");
  const addRows = () => openFileDialog((files) => startRefit(model, {}, files));
  const rowsNote = rows.length >= MAX_WARNING_ROWS && "only the worst are shown";
  const buttons = [
    hasOptions && createRefitButton(model, options),
    needs_more_rows && !model.refit_refusal && createButton("Fit again with more rows…", addRows),
    !hasOptions &&
      hasPoints &&
      WARNINGS_WITH_SWEEP.includes(code) &&
      createButton(`Find ${model.radius ? "the radius" : "k"} for me`, () =>
        startSweep(view, sweepPanel),
      ),
    rows.length > 0 &&
      createButton("Show these rows", () => embeddingCard.highlightRows(rows, rowsNote)),
  ].filter(Boolean);
  const snippet = hasPoints && SNIPPET_BUILDERS[code]?.(model);
  return [
    buttons.length > 0 && createElement("div", "toolbar", ...buttons),
    sweepPanel,
    snippet && createSnippetElement(`${INPUT_COMMENT}\n${snippet}`),
  ];
}

/** Return a button that refits with `options`, or the reason why the model cannot be refitted. */
function createRefitButton(model, options) {
  if (model.refit_refusal) {
    const summary = createElement("summary", "", "This model must be refitted in Python");
    return createElement("details", "", summary, createElement("p", "", model.refit_refusal));
  }
  const { drop_rows, ...parameters } = options;
  const changes = [
    Object.keys(parameters).length > 0 && `with ${formatKeywordArguments(parameters)}`,
    drop_rows && `without ${formatCount(drop_rows.length, "row")}`,
  ];
  const label = `Fit again ${changes.filter(Boolean).join(", ")}`;
  return createButton(label, () => startRefit(model, options), "primary");
}

function startRefit({ name, version }, options, files = []) {
  const body = buildFormData(files, { ...options, version });
  return runTransfer(`Refitting ${name}`, async (transferOptions) =>
    trackJob(await requestJson(`${buildModelPath(name)}/refit`, { body, ...transferOptions })),
  );
}

function startSweep({ model, signal }, container) {
  const onDone = ({ result }) => {
    if (signal.aborted) return false;
    const conclusion =
      result.improves && createRefitButton(model, { [result.over]: result.recommended });
    renderSweepResult(container, result, conclusion);
    return true;
  };
  const body = buildFormData([], { model: model.name, version: model.version });
  return runTransfer(`Sweeping ${model.name}`, async (options) =>
    trackJob(await requestJson("sweep", { body, ...options }), { onDone }),
  );
}

function formatKeywordArguments(options) {
  return Object.entries(options)
    .map(([name, value]) => `${name}=${JSON.stringify(value)}`)
    .join(", ");
}

function createSnippetElement(snippet) {
  const codeBlock = Object.assign(createElement("pre", "", snippet), { tabIndex: 0 });
  const copyButton = createButton("Copy", () => copyText(codeBlock, copyButton));
  return createElement(
    "details",
    "",
    createElement("summary", "", "In Python"),
    codeBlock,
    copyButton,
  );
}
