// The selected model and version, kept in sync with the header's menus and the URL's query.
//
// Each selection creates a new ModelView and new copies of the cards, and aborts the requests of
// the previous view. So a late response is never shown or downloaded under another model's name.

import { buildModelPath, buildResourcePath, requestJson } from "./api.js";
import { $, createElement, setChildren, setOptions } from "./dom.js";
import { formatCount } from "./format.js";
import { createTaskRunner } from "./task-runner.js";

const REFRESH_INTERVAL_MILLISECONDS = 10_000;
const cardTemplates = [...document.querySelectorAll(".model-card")].map((card) =>
  card.cloneNode(true),
);
const runTask = createTaskRunner($("#notice .error"));
let onViewOpened;
let listingText; // The latest response of `GET /models`, serialized to detect a change.

/** The model descriptions from the latest `GET /models`. */
let models = [];
/** The ModelView that is displayed, or null. */
export let currentView = null;

/**
 * The data source of the cards: one version of one model. It dispatches `versionschange` when a
 * version of the model is added, activated or deleted.
 */
export class ModelView extends EventTarget {
  #trainingDataPromise;

  /**
   * @param {object} model The version's description, from the API.
   * @param {AbortSignal} signal Aborts when another model or version is selected.
   */
  constructor(model, signal) {
    super();
    this.model = model;
    this.signal = signal;
    this.hasTrainingData = model.approximation?.method !== "mlp";
  }

  /** Copy the model's current versions from its entry in `GET /models`. */
  updateVersions({ versions, active_version, previous_version }) {
    const active = this.model.version === active_version;
    const fields = { versions, active, active_version, previous_version };
    const isChanged = ([name, value]) => String(this.model[name]) !== String(value);
    if (!Object.entries(fields).some(isChanged)) return;
    Object.assign(this.model, fields);
    this.dispatchEvent(new Event("versionschange"));
  }

  /** Fetch the JSON of one of this version's resources, such as "diagnostics". */
  fetchResource(resource, signal = this.signal) {
    return requestJson(buildResourcePath(this.model, resource), { signal });
  }

  /** Fetch the training points' plot data once for all cards. Resolves to null for an `mlp`. */
  async fetchTrainingData() {
    if (!this.hasTrainingData) return null;
    return (this.#trainingDataPromise ??= this.fetchResource("training").catch((error) => {
      this.#trainingDataPromise = null;
      throw error;
    }));
  }

  /** Create a task runner that shows errors in `card`, and is aborted with this view. */
  createTaskRunner(card, options) {
    return createTaskRunner($(".error", card), { ...options, parentSignal: this.signal });
  }

  /** Fetch another `version` of this model, as a ModelView with the same lifetime. */
  async fetchVersion(version, signal) {
    return new ModelView(await fetchDescription(this.model.name, version, signal), this.signal);
  }
}

const fetchDescription = (name, version, signal) =>
  requestJson(`${buildModelPath(name)}?${new URLSearchParams({ version })}`, { signal });

/**
 * Open the model in the URL's query, and listen to the menus and the browser's history.
 * @param {(view: ModelView) => void} callback Called each time a model or version is opened.
 */
export function initModelSelection(callback) {
  onViewOpened = callback;
  const openModelFromUrl = () => {
    const query = new URLSearchParams(location.search);
    return openModel(query.get("model"), query.get("version"));
  };
  $("#model").onchange = () => selectModel($("#model").value);
  $("#version").onchange = () => selectModel($("#model").value, $("#version").value);
  addEventListener("popstate", openModelFromUrl);
  // Other clients change the models too. After a failure, the next refresh tries again.
  const refreshIfVisible = () =>
    document.hidden || refreshModels({ skipKeyPrompt: true }).catch(() => {});
  for (const type of ["focus", "visibilitychange"]) addEventListener(type, refreshIfVisible);
  setInterval(refreshIfVisible, REFRESH_INTERVAL_MILLISECONDS);
  return openModelFromUrl();
}

/**
 * Open a model, and add it to the browser's history.
 * @param {string} name
 * @param {number | string} [version] Defaults to the active version.
 */
export function selectModel(name, version) {
  const query = `?${new URLSearchParams({ model: name, ...(version && { version }) })}`;
  if (query !== location.search) history.pushState(null, "", query);
  return openModel(name, version);
}

/**
 * Fetch `models` again, and update the header's menus, the failed files and the current view.
 * @param {object} [options] As for `requestJson`.
 */
export async function refreshModels(options) {
  const view = currentView; // A view that opens during the request has newer data than its response.
  const listing = await requestJson("models", options);
  if (view !== currentView) return;
  models = listing.models;
  // Replacing a menu's options closes it.
  if (listingText === (listingText = JSON.stringify(listing))) return;
  const menuOptions = models.map(({ name }) => [name, name]);
  setOptions($("#model"), menuOptions, $("#model").value);
  $("#model").parentNode.hidden = !models.length;
  renderFailedFiles(listing.failed);
  if (!view) return;
  const { name, version } = view.model;
  const listedModel = findModel(name);
  if (!listedModel?.versions.includes(version)) return openModel(name, version);
  updateVersionMenu(listedModel, version);
  view.updateVersions(listedModel);
}

/**
 * @param {string} name
 * @returns {object | undefined} The description of model `name` in `models`.
 */
export const findModel = (name) => models.find((model) => model.name === name);

function renderFailedFiles(failedFiles) {
  const items = failedFiles.map(({ file, error }) =>
    createElement("li", "", createElement("strong", "", file), `: ${error}`),
  );
  $("#failed-files").hidden = !items.length;
  $("#failed-files summary").textContent =
    `${formatCount(items.length, "file")} in the models directory could not be served`;
  setChildren($("#failed-files ul"), ...items);
}

function openModel(name, version) {
  return runTask(async (signal) => {
    resetPage(name);
    try {
      await refreshModels({ signal });
      const listedModel = name ? findModel(name) : models[0];
      $("#model").value = listedModel?.name;
      $("#welcome").hidden = Boolean(name || listedModel);
      if (!listedModel) {
        if (name) throw new Error(`There is no model named “${name}”. Choose another, or add it.`);
        return;
      }
      updateVersionMenu(listedModel, version ?? listedModel.version);
      const isListedVersion = !version || Number(version) === listedModel.version;
      const model = isListedVersion
        ? listedModel
        : await fetchDescription(listedModel.name, version, signal);
      if (!name) history.replaceState(null, "", `?${new URLSearchParams({ model: model.name })}`);
      document.title = `${model.name} · Isomap explorer`;
      $("#model-summary").textContent = formatModelSummary(model);
      document.body.dataset.state = "open";
      currentView = new ModelView(model, signal);
      onViewOpened(currentView);
    } finally {
      if (!currentView && !signal.aborted) document.body.dataset.state = "none";
    }
  });
}

function resetPage(nextModelName) {
  currentView = null;
  document.body.dataset.state = "opening";
  for (const template of cardTemplates) $(`#${template.id}`).replaceWith(template.cloneNode(true));
  if (nextModelName !== $("#version").dataset.model) $("#version").parentNode.hidden = true;
  $("#welcome").hidden = true;
  setChildren($("#model-summary"));
}

function updateVersionMenu({ name, versions, active_version }, selectedVersion) {
  const options = versions.map((version) => [
    version === active_version ? `${version} (active)` : `${version}`,
    version,
  ]);
  setOptions($("#version"), options.reverse(), selectedVersion);
  $("#version").dataset.model = name;
  $("#version").parentNode.hidden = false;
}

function formatModelSummary(model) {
  const parts = [
    formatCount(model.n_samples, "point"),
    `${formatCount(model.n_features, "feature")} to ${formatCount(model.n_components, "component")}`,
    model.n_neighbors && formatCount(model.n_neighbors, "neighbour"),
    model.radius && `radius ${model.radius}`,
    model.n_landmarks && formatCount(model.n_landmarks, "landmark"),
    model.metric,
    model.prediction && `then ${model.prediction.estimator}`,
    model.approximation && "approximate",
  ];
  return parts.filter(Boolean).join(" · ");
}
