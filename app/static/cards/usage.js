// The usage card: an example request in curl or Python, and the ONNX download.

import { downloadFile } from "../common/activity.js";
import { getApiKey } from "../common/api-key.js";
import { buildResourcePath } from "../common/api.js";
import { $, copyText } from "../common/dom.js";
import { formatFileName } from "../common/format.js";

const VALUES_PER_LINE = 16; // A terminal may truncate a pasted line at 4,096 bytes.
// Snippets read the key from the environment, to keep it out of the clipboard and shell history.
const API_KEY_COMMENT = "# Put your key in the environment first: export ISOMAP_API_KEY=...";

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Each returns a list of lines. curl reads the body from stdin, as Linux caps arguments at 128 KB.
const SNIPPET_BUILDERS = {
  curl: ({ url, formatBody, hasKey }) => [
    hasKey && API_KEY_COMMENT,
    `curl ${quoteForShell(url)} \\`,
    hasKey && '  -H "Authorization: Bearer $ISOMAP_API_KEY" \\',
    "  -H 'Content-Type: application/json' --data-binary @- <<'JSON'",
    formatBody("null"),
    "JSON",
  ],
  Python: ({ url, formatBody, hasKey, resultField }) => [
    hasKey && API_KEY_COMMENT,
    hasKey ? "import json, os, urllib.request\n" : "import json, urllib.request\n",
    `body = ${formatBody("None")}`,
    'headers = {"Content-Type": "application/json"}',
    hasKey && 'headers["Authorization"] = "Bearer " + os.environ["ISOMAP_API_KEY"]',
    `request = urllib.request.Request(${JSON.stringify(url)}, json.dumps(body).encode(), headers)`,
    `print(json.load(urllib.request.urlopen(request))["${resultField}"])`,
  ],
};

/**
 * Render an example request for the model in `card`, and connect its buttons.
 * @param {ModelView} view
 * @param {HTMLElement} card
 */
export function initUsageCard(view, card) {
  const { model } = view;
  const codeBlock = $("#snippet", card);
  const languageMenu = $("#language", card);
  const copyButton = $("#copy-snippet", card);
  $("#download-onnx", card).onclick = () =>
    downloadFile(buildResourcePath(model, "onnx"), formatFileName(model, ".onnx"));
  copyButton.onclick = () => copyText(codeBlock, copyButton);
  view.createTaskRunner(card)(async (signal) => {
    const point = await fetchExamplePoint(view, signal);
    const [route, resultField] = model.prediction
      ? ["predict", "predictions"]
      : ["embed", "embeddings"];
    const url = new URL(route, location).href;
    const formatBody = (nullLiteral) => formatRequestBody(model, point, nullLiteral);
    const renderSnippet = () => {
      const hasKey = getApiKey() !== null;
      const lines = SNIPPET_BUILDERS[languageMenu.value]({ url, formatBody, resultField, hasKey });
      codeBlock.textContent = `${lines.filter(Boolean).join("\n")}\n`;
    };
    languageMenu.onchange = renderSnippet;
    view.addEventListener("versionschange", renderSnippet);
    renderSnippet();
    copyButton.disabled = false;
  });
}

/** Return the first training point, which is always valid input, or else a point of zeros. */
async function fetchExamplePoint(view, signal) {
  if ((await view.fetchTrainingData())?.has_points) {
    return (await view.fetchResource("training/points/0", signal)).values;
  }
  const point = Array(view.model.n_features).fill(0);
  for (const { position, categories } of view.model.text_features) point[position] = categories[0];
  return point;
}

/** Format the body as a JSON or Python literal, with `nullLiteral` for missing values. */
function formatRequestBody({ name, version, active, allows_missing }, point, nullLiteral) {
  const values = point.map((value) =>
    value === null && allows_missing ? nullLiteral : JSON.stringify(value ?? 0),
  );
  const lines = d3
    .range(0, values.length, VALUES_PER_LINE)
    .map((start) => values.slice(start, start + VALUES_PER_LINE).join(", "));
  const versionField = active ? "" : ` "version": ${version},`;
  return `{"model": ${JSON.stringify(name)},${versionField} "points": [[${lines.join(",\n  ")}]]}`;
}
