// The HTTP client. A request that fails authentication prompts for the API key and is retried.

import { getApiKey, promptForApiKey } from "./api-key.js";
import { assertFilesUnchanged } from "./files.js";

/** A failed request. `status` is the HTTP status, or 0 if there was no response. */
class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} name
 * @returns {string} The relative URL of the model `name`.
 */
export const buildModelPath = (name) => `models/${encodeURIComponent(name)}`;

/**
 * @param {{name: string, version: number}} model
 * @param {string} resource Such as "onnx" or "training/embedding".
 * @returns {string} The relative URL of `resource` for that version of the model.
 */
export const buildResourcePath = (model, resource) =>
  `${buildModelPath(model.name)}/${resource}?version=${model.version}`;

/**
 * Build a multipart body.
 * @param {File[]} files Each is sent as a field named "file".
 * @param {object} [fields] An array repeats its field. Null and empty values are omitted.
 * @returns {FormData}
 */
export function buildFormData(files, fields = {}) {
  const formData = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values ?? []].flat()) if (value !== "") formData.append(name, value);
  }
  for (const file of files) formData.append("file", file);
  return formData;
}

/**
 * Send a request to the API.
 * @param {string} path
 * @param {object} [options]
 * @param {FormData | object} [options.body] Anything but FormData is sent as JSON.
 * @param {string} [options.method] Defaults to POST with a body, and GET without.
 * @param {string} [options.accept] The Accept header.
 * @param {AbortSignal} [options.signal]
 * @param {(fraction: number) => void} [options.onProgress] Reports the upload if there is a body,
 *   and otherwise the download.
 * @param {boolean} [options.skipKeyPrompt] Throw on 401 and 403 instead of prompting for a key.
 * @returns {Promise<Blob>} The response body.
 * @throws {RequestError} If there is no response, or its status is not 2xx.
 * @throws {FileChangedError} If a file in `body` has changed on disk.
 */
export async function requestBlob(path, options = {}) {
  const files =
    options.body instanceof FormData
      ? [...options.body.values()].filter((value) => value instanceof File)
      : [];
  const apiKey = getApiKey();
  await assertFilesUnchanged(files);
  const { status, response } = await sendRequest(path, apiKey, options);
  options.signal?.throwIfAborted();
  if (status >= 200 && status < 300) return response;
  if (!status) {
    await assertFilesUnchanged(files);
    throw new RequestError(0, "The service did not respond. Check that it is running.");
  }
  const errorBody = await parseJson(response).catch(() => ({}));
  const { detail = `The service responded with status ${status}.` } = errorBody;
  if (!options.skipKeyPrompt && (status === 401 || (status === 403 && apiKey))) {
    const hasNewKey = apiKey !== getApiKey() || (await promptForApiKey(apiKey ? detail : ""));
    if (hasNewKey) return requestBlob(path, options);
    throw new RequestError(status, "This service needs its API key.");
  }
  throw new RequestError(status, detail);
}

/**
 * Call `requestBlob`, and parse the response as JSON.
 * @param {string} path
 * @param {object} [options] As for `requestBlob`.
 * @returns {Promise<object>}
 */
export async function requestJson(path, options) {
  const value = await parseJson(await requestBlob(path, options));
  options?.signal?.throwIfAborted();
  return value;
}

const parseJson = async (blob) => JSON.parse(await blob.text());

/** Uses XMLHttpRequest because `fetch` does not report upload progress. */
function sendRequest(path, apiKey, options) {
  const { body, method = body ? "POST" : "GET", accept, signal, onProgress } = options;
  signal?.throwIfAborted();
  const request = new XMLHttpRequest();
  const isJson = body && !(body instanceof FormData);
  request.open(method, path);
  request.responseType = "blob";
  if (apiKey) request.setRequestHeader("Authorization", `Bearer ${apiKey}`);
  if (accept) request.setRequestHeader("Accept", accept);
  if (isJson) request.setRequestHeader("Content-Type", "application/json");
  (body ? request.upload : request).onprogress = ({ loaded, total }) =>
    total && onProgress?.(loaded / total);
  const abortRequest = () => request.abort();
  signal?.addEventListener("abort", abortRequest);
  request.send(isJson ? JSON.stringify(body) : body);
  return new Promise((resolve) => {
    request.onloadend = () => {
      signal?.removeEventListener("abort", abortRequest);
      resolve(request);
    };
  });
}
