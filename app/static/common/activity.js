// The list of transfers and jobs. Its entries persist when another model is selected.

import { requestBlob } from "./api.js";
import { $, createButton, createElement, setChildren } from "./dom.js";
import { saveBlob } from "./files.js";

/** @typedef {{label: string, onClick: () => void}} Action A button shown beside an outcome. */

/** One entry of the list: a progress bar with a Cancel button, then an outcome. */
export class ActivityItem {
  #node = createElement("li");
  #stage = createElement("p", "hint");
  #progressBar = createElement("progress");
  #title;

  /**
   * @param {string} title
   * @param {() => void} [onCancel] Called when Cancel is clicked.
   */
  constructor(title, onCancel) {
    this.#title = createElement("strong", "", title);
    this.#progressBar.ariaLabel = title;
    const cancelButton = createButton("Cancel", onCancel);
    const toolbar = createElement("div", "toolbar", this.#progressBar, cancelButton);
    $("#activity").append(setChildren(this.#node, this.#title, this.#stage, toolbar));
  }

  /**
   * @param {string} stage The text above the progress bar.
   * @param {?number} fraction From 0 to 1, or null for an indeterminate bar.
   */
  setProgress(stage, fraction) {
    if (this.#stage.textContent !== stage) this.#stage.textContent = stage;
    d3.select(this.#progressBar).attr("value", fraction);
  }

  /**
   * Replace the progress bar with `message`, until the user clicks Dismiss or the action.
   * @param {string} message
   * @param {{isError?: boolean, action?: Action, onDismiss?: () => void}} [options]
   */
  showOutcome(message, { isError, action, onDismiss } = {}) {
    const createDismissButton = (label, onClick) =>
      createButton(label, () => {
        this.remove();
        onDismiss?.();
        onClick?.();
      });
    const actionButton = action && createDismissButton(action.label, action.onClick);
    const toolbar = createElement("div", "toolbar", actionButton, createDismissButton("Dismiss"));
    const outcome = createElement("p", isError ? "error" : "hint", message);
    setChildren(this.#node, this.#title, outcome, toolbar);
  }

  remove() {
    this.#node.remove();
  }
}

/**
 * Run an upload or a download as an entry of the list. Only its Cancel button aborts it.
 * @param {string} title
 * @param {(options: {signal: AbortSignal, onProgress: Function}) => Promise<void>} transfer
 * @param {object} [options]
 * @param {string} [options.finalStage] The text shown after the last byte is transferred.
 * @param {Action} [options.failureAction] The button shown if `transfer` throws.
 * @param {(item: ActivityItem) => Promise<void>} [options.onCancel] Shows the outcome of a cancelled
 *   transfer in its entry. By default, the entry is removed.
 */
export async function runTransfer(title, transfer, options = {}) {
  const { finalStage = "", failureAction, onCancel = (item) => item.remove() } = options;
  const controller = new AbortController();
  const item = new ActivityItem(title, () => controller.abort());
  const onProgress = (fraction) =>
    fraction < 1 ? item.setProgress("", fraction) : item.setProgress(finalStage, null);
  const confirmUnload = (event) => event.preventDefault();
  addEventListener("beforeunload", confirmUnload);
  try {
    await transfer({ signal: controller.signal, onProgress });
    item.remove();
  } catch (error) {
    if (controller.signal.aborted) onCancel(item);
    else item.showOutcome(error.message, { isError: true, action: failureAction });
  }
  removeEventListener("beforeunload", confirmUnload);
}

/**
 * Download a file from the API, with a progress bar.
 * @param {string} path
 * @param {string} fileName Gets the suffix ".zip" if the response is a zip (a graph over 2 GB).
 */
export function downloadFile(path, fileName) {
  return runTransfer(`Downloading ${fileName}`, async (options) => {
    const blob = await requestBlob(path, options);
    saveBlob(blob, blob.type === "application/zip" ? `${fileName}.zip` : fileName);
  });
}
