// The versions card: a summary of changes, side-by-side comparison, activation and rollback.

import { buildModelPath, requestJson } from "../common/api.js";
import { $, createButton, createElement, setChildren } from "../common/dom.js";
import { selectModel } from "../common/selection.js";

/**
 * Render the selected version in `card`, which stays hidden if it is the only version and active.
 * @param {ModelView} view
 * @param {HTMLElement} card
 * @param {EmbeddingCard} embeddingCard Plots the compared version.
 */
export function initVersionsCard(view, card, embeddingCard) {
  const runTask = view.createTaskRunner(card);
  const render = () => renderVersion(view, card, embeddingCard, runTask);
  view.addEventListener("versionschange", render);
  render();
}

function renderVersion(view, card, embeddingCard, runTask) {
  const { name, version, versions, active, active_version, changes, created } = view.model;
  const previousVersion = view.model.previous_version;
  card.hidden = active && versions.length === 1;
  // The active version is compared with the previous one, and any other with the active one.
  const comparedVersion = active
    ? (previousVersion ?? versions.find((candidate) => candidate !== version))
    : active_version;

  const createActivateButton = (verb, targetVersion, className) => {
    const activateVersion = async () => {
      await requestJson(`${buildModelPath(name)}/activate`, { body: { version: targetVersion } });
      if (!view.signal.aborted) selectModel(name);
    };
    return createButton(
      `${verb} version ${targetVersion}`,
      () => runTask(activateVersion),
      className,
    );
  };
  const compareButton = createButton(`Show beside version ${comparedVersion}`, () =>
    runTask(async (signal) => {
      const isPressed = compareButton.ariaPressed === "true";
      embeddingCard.setComparedView(
        isPressed ? null : await view.fetchVersion(comparedVersion, signal),
      );
      compareButton.ariaPressed = !isPressed;
    }),
  );
  compareButton.ariaPressed = embeddingCard.comparedVersion === comparedVersion;

  $("h2", card).textContent = `Version ${version}`;
  const createdText = new Date(created).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
  });
  const activeVersionText = active_version ? `version ${active_version}` : "no version";
  const status = active ? "Active: it serves" : `Not active: ${activeVersionText} serves`;
  setChildren(
    $(".stack", card),
    createElement("p", "hint", `${status} requests that specify no version. Added ${createdText}.`),
    changes && createElement("p", "", changes.summary),
    createElement(
      "div",
      "toolbar",
      !active && createActivateButton("Activate", version, "primary"),
      comparedVersion && compareButton,
      active && previousVersion && createActivateButton("Roll back to", previousVersion),
    ),
  );
}
