// The upload of saved model files, and its outcome: a new version, an existing one, or none.

import { ActivityItem } from "../common/activity.js";
import { buildFormData, requestJson } from "../common/api.js";
import { findModel, refreshModels } from "../common/selection.js";
import { announceVersion } from "./jobs.js";

// The service completes a commit that began before the cancellation. It takes a few disk flushes.
const COMMIT_WAIT_MILLISECONDS = 2000;

const formatStatus = (isActive) => (isActive ? "is active" : "is not active");

/**
 * @param {Draft} draft
 * @returns {object} The `transfer` that uploads the draft's files, and options for `runTransfer`.
 */
export function createUpload({ files, labelTable, settings }) {
  const { name } = settings;
  const startQuery = location.search;
  let modelBefore;

  async function transfer(options) {
    modelBefore = findModel(name); // In case the refresh is cancelled.
    await refreshModels({ signal: options.signal });
    modelBefore = findModel(name);
    const body = buildFormData(files, { ...settings, labels: labelTable });
    const model = await requestJson("models", { body, ...options });
    const message = modelBefore?.versions.includes(model.version)
      ? `No new version was made: the file is identical to version ${model.version}, ` +
        `which ${formatStatus(model.active)}.`
      : undefined;
    announceVersion(model, new ActivityItem(`Uploaded ${name}`), { startQuery, message });
  }

  async function onCancel(item) {
    item.setProgress("Cancelling", null);
    await new Promise((resolve) => setTimeout(resolve, COMMIT_WAIT_MILLISECONDS));
    try {
      await refreshModels();
    } catch (error) {
      const message = `It is unknown whether the model was stored. ${error.message}`;
      return item.showOutcome(message, { isError: true });
    }
    const { versions = [], active_version } = findModel(name) ?? {};
    // Uploading a copy of a staged version activates that version, and adds none.
    const version =
      versions.findLast((candidate) => !modelBefore?.versions.includes(candidate)) ??
      (active_version !== modelBefore?.active_version && active_version);
    if (!version) return item.showOutcome("Cancelled. No version was made.");
    const status = formatStatus(version === active_version);
    const message = `Too late to cancel: version ${version} of ${name} is stored, and ${status}.`;
    announceVersion({ name, version }, item, { message });
  }

  return { transfer, onCancel, finalStage: "Converting and verifying" };
}
