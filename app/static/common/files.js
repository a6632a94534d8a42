// Local files: type detection, drag and drop, the file dialog, and saving.

import { $, createElement } from "./dom.js";

const OPTIONAL_HEADER_SUFFIX = /\.((csv|tsv|txt|dat|data)(\.gz)?|xlsx)$/i;
const TYPED_TABLE_SUFFIX = /\.(json|(jsonl|ndjson)(\.gz)?|np[yz]|arrows?|feather|parquet|pq)$/i;
const OBJECT_URL_LIFETIME_MILLISECONDS = 60_000;

/**
 * @param {File} file
 * @returns {boolean} Whether the format allows either column names or data in the first row.
 */
export const hasOptionalHeader = (file) => OPTIONAL_HEADER_SUFFIX.test(file.name);

/**
 * @param {File} file
 * @returns {boolean} Whether the suffix is a table format's. Any other file is treated as a model.
 */
export const isTable = (file) => hasOptionalHeader(file) || TYPED_TABLE_SUFFIX.test(file.name);

/**
 * @param {File} file
 * @returns {string} The file's name without its format and compression suffixes.
 */
export const getFileStem = (file) => file.name.replace(/\.[^.]*(\.(z|gz|bz2|xz|lzma|lz4))?$/i, "");

/** A file was modified after the user selected it, so the browser can no longer upload it. */
export class FileChangedError extends Error {
  constructor(file) {
    super(`${file.name} has changed on disk since you selected it. Drop or choose it again.`);
  }
}

/**
 * Detect a file that was modified after it was selected, whose upload would fail like a network
 * error. Chromium refuses to read such a file, and Firefox reads the new content with the old size.
 * @param {File} file
 * @returns {Promise<boolean>}
 */
export async function hasFileChanged(file) {
  let byteCount = 0;
  try {
    const counter = new WritableStream({ write: (chunk) => (byteCount += chunk.length) });
    await file.stream().pipeTo(counter);
    return byteCount !== file.size;
  } catch {
    return true;
  }
}

/**
 * @param {File[]} files
 * @throws {FileChangedError} If one of `files` has changed on disk.
 */
export async function assertFilesUnchanged(files) {
  for (const file of files) if (await hasFileChanged(file)) throw new FileChangedError(file);
}

/**
 * @param {(files: File[]) => void} onFiles Not called if the dialog is cancelled.
 * @param {{multiple?: boolean}} [options]
 */
export function openFileDialog(onFiles, { multiple = false } = {}) {
  const input = Object.assign($("#file-input"), { multiple, value: "" });
  input.onchange = () => input.files.length && onFiles([...input.files]);
  input.click();
}

/**
 * Accept dropped files anywhere on the page.
 * @param {(files: File[]) => void} onFiles The default handler. A drop inside a `.drop-target`
 *   element calls that element's `handleFiles` property instead.
 */
export function enableFileDrop(onFiles) {
  const findDropTarget = ({ target }) => target.closest?.(".drop-target");
  const updateHighlight = (event) => {
    $(".drop-target.drag-over")?.classList.remove("drag-over");
    const dropTarget = event && findDropTarget(event);
    dropTarget?.classList.add("drag-over");
    $("#drop-hint").hidden = !event || Boolean(dropTarget);
  };
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    updateHighlight(event);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || updateHighlight(null));
  addEventListener("drop", (event) => {
    updateHighlight(null);
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    (findDropTarget(event)?.handleFiles ?? onFiles)([...event.dataTransfer.files]);
  });
}

/**
 * Save `blob` through the browser's download manager.
 * @param {Blob} blob
 * @param {string} fileName
 */
export function saveBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  Object.assign(createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MILLISECONDS);
}
