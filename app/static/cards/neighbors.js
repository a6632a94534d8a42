// The neighbors card: the training rows nearest to the selected point along the manifold.

import { buildResourcePath, requestJson } from "../common/api.js";
import { $, createElement, setChildren } from "../common/dom.js";
import { createRangeFormatter, formatRowName } from "../common/format.js";

/**
 * List the neighbors of each point that the user selects in `card`, and link them on the plot.
 * @param {ModelView} view
 * @param {HTMLElement} card
 * @param {EmbeddingCard} embeddingCard Reports the selected points, and draws the links.
 */
export function initNeighborsCard(view, card, embeddingCard) {
  const runTask = view.createTaskRunner(card);
  let newPointNeighbors; // The response for all new points, which the first selection requests.
  let isNewPointSelected = false;

  const clearNeighbors = () => {
    setChildren($(".stack", card));
    embeddingCard.setNeighbors(null, []);
  };
  const closeCard = () => {
    runTask(clearNeighbors);
    card.hidden = true;
  };
  const showNeighbors = (name, origin, fetchResponse, pointIndex = 0) =>
    runTask(async (signal) => {
      clearNeighbors();
      card.hidden = false;
      $(".hint", card).textContent = `Nearest along the manifold to ${name}.`;
      const response = await fetchResponse(signal);
      const trainingData = await view.fetchTrainingData();
      signal.throwIfAborted();
      setChildren($(".stack", card), createNeighborTable(response, pointIndex, trainingData));
      embeddingCard.setNeighbors(origin, response.indices[pointIndex]);
    });

  embeddingCard.addEventListener("pointselect", async ({ detail: index }) => {
    isNewPointSelected = false;
    const trainingData = await view.fetchTrainingData();
    const path = `${buildResourcePath(view.model, "neighbors")}&row=${trainingData.rows[index]}`;
    const origin = embeddingCard.getCoordinates(index);
    showNeighbors(formatRowName(trainingData, index), origin, (signal) =>
      requestJson(path, { signal }),
    );
  });
  embeddingCard.addEventListener("newpointselect", ({ detail: { newPoints, rowIndex } }) => {
    isNewPointSelected = true;
    const fetchResponse = async (signal) => {
      if (newPointNeighbors) return newPointNeighbors;
      const text = await (await newPoints.sendFile("neighbors", {}, { signal })).text();
      signal.throwIfAborted();
      return (newPointNeighbors = JSON.parse(text));
    };
    const origin = newPoints.components.map((values) => values[rowIndex]);
    showNeighbors(
      `the ${newPoints.describeRow(rowIndex).join(", ")}`,
      origin,
      fetchResponse,
      rowIndex,
    );
  });
  embeddingCard.addEventListener("newpointschange", () => {
    newPointNeighbors = null;
    if (isNewPointSelected) closeCard();
  });
  embeddingCard.addEventListener("escape", closeCard);
  $("#clear-neighbors", card).onclick = closeCard;
  if (view.hasTrainingData) embeddingCard.enableSelection();
}

function createNeighborTable({ indices, distances, ids, labels }, pointIndex, trainingData) {
  const formatDistance = createRangeFormatter([0, d3.max(distances[pointIndex])]);
  const columns = [
    ids ? [trainingData.id_name ?? "Id", ids[pointIndex]] : ["Row, from 0", indices[pointIndex]],
    labels && [trainingData.label_name ?? "Label", labels[pointIndex]],
    ["Distance", distances[pointIndex].map(formatDistance)],
  ].filter(Boolean);
  const createRow = (tagName, cells) =>
    createElement("tr", "", ...cells.map((cell) => createElement(tagName, "", cell)));
  const [titles, values] = d3.transpose(columns);
  const table = createElement(
    "table",
    "",
    createElement("thead", "", createRow("th", titles)),
    createElement("tbody", "", ...d3.transpose(values).map((cells) => createRow("td", cells))),
  );
  return createElement("div", "scrollable", table);
}
