"""From a batch of points to the reply that a caller requested, for HTTP and for bulk embedding."""

from dataclasses import dataclass, replace

import numpy as np

from converter.embedder import MAX_RANKED_NEIGHBORS, Embedded, Embedder
from converter.errors import ModelError, PointsError
from converter.model.arrays import Floats, Indices
from converter.model.info import ModelInfo
from converter.tables import Batch, Reply


@dataclass(frozen=True, kw_only=True)
class RequestedOutputs:
    """The results that a caller requests for each point.

    Parameters
    ----------
    embeddings, predictions, probabilities : bool
    novelty : bool
        The distance to the nearest training point, in units of the model's spacing.
    novel : bool
        Only whether the novelty is above 1.
    n_neighbors : int
        The number of nearest training rows to return, with their distances, ids and labels.
    partial : bool
        Whether a valid point that has no embedding gets null results, and is not an error.
    """

    embeddings: bool = True
    predictions: bool = False
    probabilities: bool = False
    novelty: bool = False
    novel: bool = False
    n_neighbors: int = 0
    partial: bool = False

    @property
    def needs_predictor(self) -> bool:
        """Whether the pipeline's last step must run."""
        return self.predictions or self.probabilities

    def check_supported(self, info: ModelInfo) -> None:
        """Raise a `ModelError` if the model that `info` describes cannot give these outputs."""
        if self.needs_predictor:
            info.require_predictor(self.probabilities)
        if (self.novelty or self.novel) and not info.spacing:
            raise ModelError(
                "this model holds no training points to measure novelty by; use the exact model"
            )

    def count_values_per_row(self, info: ModelInfo) -> int:
        """Return the number of values computed for each point. A predictor computes all of its."""
        count = info.n_components + 2 * self.n_neighbors
        if self.needs_predictor:
            shapes = info.require_predictor().shapes.values()
            count += sum(shape[0] if shape else 1 for shape in shapes)
        return count

    def embed_points(self, embedder: Embedder, points: Floats) -> Embedded:
        """Return `embedder.embed(points)`, with what these outputs need."""
        return embedder.embed(
            points, predict=self.needs_predictor, n_neighbors=self.n_neighbors, partial=self.partial
        )

    def compute_reply(self, embedder: Embedder, batch: Batch) -> Reply:
        """Run a model on a batch.

        Parameters
        ----------
        embedder : Embedder
        batch : Batch

        Returns
        -------
        Reply
            Its `source` has no points, as a Dask worker may have to send it back.

        Raises
        ------
        PointsError
            Names the row or line of a point that cannot be embedded.
        """
        with batch.locate_row_errors():
            embedded = self.embed_points(embedder, batch.points)
        source = replace(batch, points=batch.points[:0].copy())
        return self.build_reply(embedder, embedded, source)

    def build_reply(self, embedder: Embedder, embedded: Embedded, batch: Batch) -> Reply:
        """Select the requested outputs among a model's results.

        Parameters
        ----------
        embedder : Embedder
        embedded : Embedded
            The results for `batch`.
        batch : Batch

        Returns
        -------
        Reply
        """
        novelty = embedded.novelty if self.novelty or self.novel else None
        prediction = embedder.info.prediction
        reply = Reply(
            embedded.embeddings if self.embeddings else None,
            novelty if self.novelty else None,
            batch,
            embedded.predictions if self.predictions else None,
            embedded.probabilities if self.probabilities else None,
            prediction.classes if prediction else None,
            novelty > 1 if self.novel and novelty is not None else None,
        )
        if self.partial:
            reply.is_missing = ~np.isfinite(embedded.embeddings).all(axis=1)
        if embedded.neighbor_indices is None:
            return reply
        return _add_neighbors(
            reply, embedder, embedded.neighbor_distances, embedded.neighbor_indices
        )


def find_training_row_neighbors(embedder: Embedder, row: int, n_neighbors: int) -> Reply:
    """Return a reply with the `n_neighbors` training rows nearest to `row`, excluding itself.

    Raises
    ------
    ModelError
        If the model cannot search.
    PointsError
        If `row` or `n_neighbors` is out of range.
    """
    embedder.require_neighbor_search(n_neighbors)
    if n_neighbors > (limit := min(embedder.info.n_samples, MAX_RANKED_NEIGHBORS) - 1):
        raise PointsError(f"n_neighbors must be from 1 to {limit} for a row; got {n_neighbors}")
    distances, indices = embedder.kneighbors_of_rows([row], n_neighbors + 1)
    # Duplicates of the row also have distance 0, so it may not be first, or even among them.
    ranks = np.flatnonzero(indices[0] != row)[:n_neighbors]
    return _add_neighbors(Reply(None), embedder, distances[:, ranks], indices[:, ranks])


def _add_neighbors(
    reply: Reply, embedder: Embedder, distances: Floats | None, indices: Indices
) -> Reply:
    ids, labels = embedder.training_ids, embedder.training_labels
    return replace(
        reply,
        neighbor_indices=indices,
        neighbor_distances=distances,
        neighbor_ids=None if ids is None else ids[indices],
        neighbor_labels=None if labels is None else labels[indices],
    )
