// The form that adds a model, from saved model files or from a table to fit.
//
// The form displays one Draft. New files start a new draft, so no setting carries over to another
// file. A submitted draft is kept, so that it can be reopened after a failure.

import { runTransfer } from "../common/activity.js";
import { buildFormData, requestJson } from "../common/api.js";
import { $, createButton, createElement, scrollToElement, setChildren } from "../common/dom.js";
import {
  assertFilesUnchanged,
  getFileStem,
  hasFileChanged,
  hasOptionalHeader,
  isTable,
  openFileDialog,
} from "../common/files.js";
import { formatList } from "../common/format.js";
import { currentView, findModel, refreshModels } from "../common/selection.js";
import { createTaskRunner } from "../common/task-runner.js";
import { pollJobs, trackJob } from "./jobs.js";
import { renderPreview } from "./preview.js";
import { formatSizeName, renderSweepResult } from "./sweep.js";
import { createUpload } from "./upload.js";

/**
 * @typedef {object} Draft
 * @property {File[]} files
 * @property {File} [labelTable] The ids and labels of a saved model's training rows.
 * @property {object} [settings] The values of the form's fields, by name.
 * @property {object} [columnRoles] The fields `columns`, `exclude`, `label` and `id`.
 */

const PREVIEW_FIELDS = ["header", "impute", "scale", "metric"]; // Sent to /preview and /sweep.
const ADVANCED_FIELDS = ["radius", "n_landmarks", "metric"];
// The service's rule, checked here so that a large file is not uploaded only to be rejected.
const NAME_PATTERN = /^[\p{L}\p{N}_][\p{L}\p{N}_ .,()+=@-]{0,62}(?<![ .])$/u;
const NAME_RULE =
  "Use up to 63 letters, digits, spaces and _.,()+=@- characters. " +
  "Start with a letter or digit, and do not end with a dot.";
const card = $("#model-form");
const form = $("form", card);
const fields = form.elements;
// Two runners, so that submitting does not abort a preview that is loading.
const runPreviewTask = createTaskRunner($(".error", card), { onReselectFile: reselectFiles });
const runSubmitTask = createTaskRunner($(".error", card), { onReselectFile: reselectFiles });
let draft;
let previewHasProblems;

const listFileNames = (files) => files.map(({ name }) => name);

/**
 * Open the form with default settings. If `files` are edited copies of the displayed files, the
 * settings are kept.
 * @param {File[]} files
 */
export async function openFormWithFiles(files) {
  const hasSameNames =
    !card.hidden && String(listFileNames(files)) === String(listFileNames(draft.files));
  const isEditedCopy = hasSameNames && (await hasFileChanged(draft.files.at(-1)));
  openForm(isEditedCopy ? { ...captureDraft(), files } : { files });
}

/**
 * Display a draft, and load its preview if it is a table.
 * @param {Draft} draft
 */
function openForm({ files, labelTable, settings = {}, columnRoles = {} }) {
  if (files.length > 1 && files.filter(isTable).length === 1) {
    labelTable = files.find(isTable);
    files = files.filter((file) => file !== labelTable);
  }
  draft = { files, labelTable, columnRoles };
  previewHasProblems = false;
  const hasTable = files.some(isTable);
  form.reset();
  fields.name.value = getFileStem(files.at(-1));
  for (const [name, value] of Object.entries(settings)) {
    fields[name][fields[name].type === "checkbox" ? "checked" : "value"] = value ?? "";
  }
  $("h2", card).textContent = hasTable
    ? `Fit ${formatList(listFileNames(files))}`
    : "Upload a saved model";
  $("#submit").textContent = hasTable ? "Fit" : "Upload";
  $("#table-settings").hidden = $("#table-settings").disabled = !hasTable;
  $("details", card).open = ADVANCED_FIELDS.some((name) => fields[name].value);
  fields.header.parentNode.hidden = !hasOptionalHeader(files[0]);
  setChildren($("#preview"));
  setChildren($("#sweep"));
  form.hidden = hasTable && files.length > 1;
  card.hidden = false;
  renderFileList();
  checkName();
  updateEmbedButton();
  card.focus({ preventScroll: true });
  scrollToElement(card);
  // A failure is ignored here, as the preview or the submission will report it.
  refreshModels().then(checkName, () => {});
  if (!hasTable) runPreviewTask();
  else if (files.length === 1) loadPreview();
  else runPreviewTask(() => Promise.reject(new Error("Select one table at a time.")));
}

/** Show the "Embed it with … instead" button if the draft is a table and a model is selected. */
export function updateEmbedButton() {
  $("#embed-instead").hidden = !currentView || !draft || !isTable(draft.files[0]);
  $("#embed-instead").textContent = `Embed it with ${currentView?.model.name} instead`;
}

/** Start a sweep on the displayed table. Its result sets the `n_neighbors` or `radius` field. */
function startSweep() {
  submitDraft(createSweep);
}

function reselectFiles() {
  const multiple = !isTable(draft.files[0]);
  openFileDialog((files) => openForm({ ...captureDraft(), files }), { multiple });
}

/** Return the draft with the fields' current values. Checkboxes at their default are omitted. */
function captureDraft() {
  const entries = [...form.querySelectorAll("[name]:enabled:not(#preview *)")]
    .filter((field) => field.type !== "checkbox" || field.checked !== field.defaultChecked)
    .map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value.trim()]);
  return { ...draft, settings: Object.fromEntries(entries) };
}

function buildPreviewBody(extraFields) {
  const settings = Object.fromEntries(
    PREVIEW_FIELDS.map((name) => [name, fields[name].value.trim()]),
  );
  return buildFormData(draft.files, { ...settings, ...draft.columnRoles, ...extraFields });
}

function closeForm() {
  runPreviewTask();
  card.hidden = true;
}

/** Several model files are the steps of one pipeline, so the user can reorder them. */
function renderFileList() {
  const { files } = draft;
  const moveFileUp = (index) => {
    draft.files = files.toSpliced(index - 1, 2, files[index], files[index - 1]);
    renderFileList();
  };
  const items = files.map((file, index) =>
    createElement(
      "li",
      "",
      file.name,
      index > 0 && createButton("Move up", () => moveFileUp(index)),
    ),
  );
  $("#model-files").hidden = isTable(files[0]);
  $("#model-files p").hidden = files.length === 1;
  $("#label-table").textContent = draft.labelTable
    ? `${draft.labelTable.name} gives the ids and labels of the training rows.`
    : "To name the training rows, select a table of their ids and labels together with the model.";
  setChildren($("#model-files ol"), ...items);
}

/** Report an invalid name, which blocks submission, or the name of an existing model. */
function checkName() {
  const name = fields.name.value.trim();
  $("#name-error").textContent = NAME_PATTERN.test(name) ? "" : NAME_RULE;
  fields.name.setCustomValidity($("#name-error").textContent);
  const model = findModel(name);
  $("#existing-model").hidden = $("#existing-model").disabled = !model;
  $("#existing-model p").textContent = model
    ? `“${model.name}” exists, so this will become a new version of it.`
    : "";
}

function loadPreview() {
  return runPreviewTask(async (signal) => {
    previewHasProblems = false;
    const preview = await requestJson("preview", { body: buildPreviewBody(), signal });
    previewHasProblems = preview.problems.length > 0;
    const onRolesChange = (columnRoles) => {
      draft.columnRoles = columnRoles;
      invalidatePreview();
    };
    const imputeWithMedian = () => {
      fields.impute.value = "median";
      invalidatePreview();
    };
    const onImpute = fields.impute.value === "none" ? imputeWithMedian : null;
    renderPreview(preview, { onRolesChange, onImpute });
  });
}

/** Discard the sweep result and reload the preview, after a change to the input of both. */
function invalidatePreview() {
  setChildren($("#sweep"));
  loadPreview();
}

/**
 * Start a transfer of the draft, unless it is certain to fail.
 * @param {(draft: Draft, failureAction: Action) => object} createTransfer Returns the `transfer`
 *   for `runTransfer`, and any of its options. By default, the transfer creates a job.
 */
function submitDraft(createTransfer) {
  const submittedDraft = captureDraft();
  const title = `Uploading ${formatList(listFileNames(draft.files))}`;
  const failureAction = { label: "Back to the form", onClick: () => openForm(submittedDraft) };
  const onCancel = (item) => {
    item.remove();
    pollJobs(); // If the job was already created, it is listed with its own Cancel button.
  };
  return runSubmitTask(async () => {
    await assertFilesUnchanged(submittedDraft.files);
    if (previewHasProblems) throw new Error("Fix the problem reported below the table first.");
    const { transfer, ...options } = createTransfer(submittedDraft, failureAction);
    if (createTransfer !== createSweep) closeForm();
    const finalStage = "Reading the table";
    runTransfer(title, transfer, { finalStage, failureAction, onCancel, ...options });
  });
}

function createFit({ files, settings, columnRoles }, failureAction) {
  const body = buildFormData(files, { ...settings, ...columnRoles });
  const transfer = async (options) =>
    trackJob(await requestJson("fit", { body, ...options }), { failureAction });
  return { transfer };
}

function createSweep() {
  const over = fields.radius.value ? "radius" : "n_neighbors";
  const serializeFields = (names) => JSON.stringify(names.map((name) => fields[name].value));
  const serializeInputs = () => JSON.stringify(draft.columnRoles) + serializeFields(PREVIEW_FIELDS);
  const serializeSize = () => serializeFields(["n_neighbors", "radius"]);
  const [startDraft, startInputs, startSize] = [draft, serializeInputs(), serializeSize()];
  const onDone = ({ result }) => {
    if (card.hidden || draft !== startDraft || serializeInputs() !== startInputs) return false;
    const focused = document.activeElement;
    const isEdited = serializeSize() !== startSize || focused === fields[over];
    const initialTop = focused.getBoundingClientRect().top;
    showSweepResult(result, !isEdited);
    // On a phone the result is inserted above the fields, and would move the one being edited.
    if (focused.matches("#model-form input")) {
      scrollBy(0, focused.getBoundingClientRect().top - initialTop);
    } else {
      scrollToElement($("#sweep"));
    }
    return true;
  };
  const body = buildPreviewBody({ over });
  const transfer = async (options) =>
    trackJob(await requestJson("sweep", { body, ...options }), { onDone });
  return { transfer };
}

/** Set the field to the recommended value if `shouldApply`, and otherwise offer a button for it. */
function showSweepResult(result, shouldApply) {
  const { over, recommended } = result;
  if (shouldApply) {
    fields.radius.value = fields.n_neighbors.value = "";
    fields[over].value = recommended;
  }
  const conclusion = shouldApply
    ? createElement("strong", "", `${formatSizeName(over)} set to ${recommended}.`)
    : createButton(`Use ${over}=${recommended}`, () => showSweepResult(result, true));
  renderSweepResult($("#sweep"), result, conclusion);
}

form.onsubmit = (event) => {
  event.preventDefault();
  submitDraft(isTable(draft.files[0]) ? createFit : createUpload);
};
for (const name of PREVIEW_FIELDS) {
  fields[name].onchange = () => {
    if (name === "header") draft.columnRoles = {}; // The column names change with the header.
    invalidatePreview();
  };
}
fields.name.oninput = checkName;
fields.radius.oninput = () => (fields.n_neighbors.value = "");
fields.n_neighbors.oninput = () => (fields.radius.value = "");
$("#find-k").onclick = startSweep;
$("#close-form").onclick = closeForm;
$("#embed-instead").onclick = () => {
  closeForm();
  $("#new-points").handleFiles(draft.files);
};
