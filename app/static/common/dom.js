// DOM helpers. Strings are inserted only as text nodes, and never parsed as HTML.

const COPY_FEEDBACK_MILLISECONDS = 2000;

/**
 * @param {string} selector
 * @param {ParentNode} [root]
 * @returns {?Element} The first descendant of `root` that matches `selector`.
 */
export const $ = (selector, root = document) => root.querySelector(selector);

/**
 * @param {string} tagName
 * @param {string} [className]
 * @param {...*} children As for `setChildren`.
 * @returns {HTMLElement}
 */
export function createElement(tagName, className, ...children) {
  const node = document.createElement(tagName);
  if (className) node.className = className;
  return setChildren(node, ...children);
}

/**
 * Replace the children of `node`.
 * @param {Element} node
 * @param {...*} children Nodes, strings or numbers. Falsy values other than 0 are skipped.
 * @returns {Element} `node`.
 */
export function setChildren(node, ...children) {
  node.replaceChildren(...children.filter((child) => child || child === 0));
  return node;
}

/**
 * @param {string} label
 * @param {() => void} onclick
 * @param {string} [className]
 * @returns {HTMLButtonElement} A button that does not submit its form.
 */
export function createButton(label, onclick, className = "") {
  return Object.assign(createElement("button", className, label), { type: "button", onclick });
}

/**
 * Replace the options of `select`.
 * @param {HTMLSelectElement} select
 * @param {Array<[string, *]>} options Pairs of a label and a value.
 * @param {*} [selectedValue]
 */
export function setOptions(select, options, selectedValue) {
  select.replaceChildren(...options.map(([label, value]) => new Option(label, value)));
  if (selectedValue !== undefined) select.value = selectedValue;
}

/**
 * Scroll the minimum distance that makes `node` visible. On a phone, results are often off screen.
 * @param {HTMLElement} node
 */
export function scrollToElement(node) {
  node.scrollIntoView({ block: node.offsetHeight > innerHeight ? "start" : "nearest" });
}

/**
 * Copy the text of `node` to the clipboard, or select it if the clipboard is unavailable.
 * @param {Element} node
 * @param {HTMLButtonElement} button Its label shows the result briefly.
 */
export async function copyText(node, button) {
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(node.textContent);
    button.textContent = "Copied";
  } catch {
    // The Clipboard API needs a secure context: HTTPS or localhost.
    getSelection().selectAllChildren(node);
    button.textContent = "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = label), COPY_FEEDBACK_MILLISECONDS);
}
