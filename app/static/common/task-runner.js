// Asynchronous tasks of which only the latest counts: starting one aborts the previous one.

import { createButton, createElement, scrollToElement, setChildren } from "./dom.js";
import { FileChangedError } from "./files.js";

const AUTH_STATUSES = [401, 403];
// No response, authentication, overload and proxy errors: the same request may succeed later.
const RETRYABLE_STATUSES = [0, ...AUTH_STATUSES, 429, 502, 503, 504];

/**
 * Create a function that runs one task at a time, so a late response never overwrites a newer one.
 * The enclosing section is marked `aria-busy` while a task runs.
 * @param {HTMLElement} errorElement Shows a task's error, with a retry button if that can help.
 * @param {object} [options]
 * @param {AbortSignal} [options.parentSignal] Aborts the running task and all later ones.
 * @param {() => void} [options.onReselectFile] Handles the button of a FileChangedError.
 * @returns {(task?: (signal: AbortSignal) => *) => Promise<void>} Called without a task, it only
 *   aborts the running one and clears the error.
 */
export function createTaskRunner(errorElement, { parentSignal, onReselectFile } = {}) {
  const card = errorElement.closest("section");
  let controller;
  parentSignal?.addEventListener("abort", () => controller?.abort());
  return async function runTask(task = () => {}) {
    controller?.abort();
    if (parentSignal?.aborted) return;
    const { signal } = (controller = new AbortController());
    setChildren(errorElement);
    card.ariaBusy = true;
    try {
      await task(signal);
    } catch (error) {
      if (signal.aborted) return;
      const retryLabel = AUTH_STATUSES.includes(error.status) ? "Enter the key" : "Try again";
      setChildren(
        errorElement,
        createElement("span", "", error.message),
        RETRYABLE_STATUSES.includes(error.status) && createButton(retryLabel, () => runTask(task)),
        error instanceof FileChangedError && createButton("Choose it again", onReselectFile),
      );
      if (card.contains(document.activeElement)) scrollToElement(errorElement);
    }
    if (!signal.aborted) card.ariaBusy = false;
  };
}
