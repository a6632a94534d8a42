// Entry point of the explorer: connects the selected model to the cards, and files to the form.

import { initDiagnosticsCard } from "./cards/diagnostics.js";
import { EmbeddingCard } from "./cards/embedding.js";
import { initInterpolationCard } from "./cards/interpolation.js";
import { initNeighborsCard } from "./cards/neighbors.js";
import { initNewPointsCard } from "./cards/new-points.js";
import { initUsageCard } from "./cards/usage.js";
import { initVersionsCard } from "./cards/versions.js";
import { $ } from "./common/dom.js";
import { enableFileDrop, openFileDialog } from "./common/files.js";
import { initModelSelection } from "./common/selection.js";
import { openFormWithFiles, updateEmbedButton } from "./model-form/form.js";
import { initJobPolling } from "./model-form/jobs.js";

enableFileDrop(openFormWithFiles);
for (const button of document.querySelectorAll(".add-model")) {
  button.onclick = () => openFileDialog(openFormWithFiles, { multiple: true });
}
initJobPolling();
initModelSelection((view) => {
  const embeddingCard = new EmbeddingCard(view, $("#embedding"));
  initVersionsCard(view, $("#versions"), embeddingCard);
  initNewPointsCard(view, $("#new-points"), embeddingCard);
  initDiagnosticsCard(view, $("#diagnostics"), embeddingCard);
  initInterpolationCard(view, $("#interpolation"), embeddingCard);
  initNeighborsCard(view, $("#neighbors"), embeddingCard);
  initUsageCard(view, $("#usage"));
  updateEmbedButton();
});
