// The API key, in sessionStorage. The window receives an `apikeychange` event when it changes.

import { $ } from "./dom.js";

const STORAGE_KEY = "isomap-key";
let pendingPrompt;

/** @returns {?string} The key that the user entered in this tab, or null. */
export const getApiKey = () => sessionStorage.getItem(STORAGE_KEY);

/**
 * Open the key dialog. Concurrent callers share one dialog.
 * @param {string} errorMessage Why the previous key was rejected, or "".
 * @returns {Promise<boolean>} Whether the user submitted a key.
 */
export function promptForApiKey(errorMessage) {
  return (pendingPrompt ??= new Promise((resolve) => {
    const [dialog, input] = [$("#key-dialog"), $("#api-key")];
    $(".error", dialog).textContent = errorMessage;
    dialog.returnValue = input.value = "";
    dialog.onclose = () => {
      const isSubmitted = Boolean(dialog.returnValue);
      pendingPrompt = null;
      if (isSubmitted) {
        sessionStorage.setItem(STORAGE_KEY, input.value.trim());
        dispatchEvent(new Event("apikeychange"));
      }
      resolve(isSubmitted);
    };
    dialog.showModal();
  }));
}
