"""A converted model, as Python programs use it."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from converter.errors import ModelError, PointsError
from converter.model.arrays import Floats, Indices
from converter.model.finite import all_finite
from converter.model.info import METADATA_KEY, UNREACHABLE, ModelInfo
from converter.model.metric import get_metric_traits
from converter.runtime import protocol
from converter.runtime.cuda import CPU
from converter.runtime.onnx_files import MappedFiles
from converter.runtime.passes import EMBEDDING, OutputRequest, Outputs, Passes
from converter.runtime.points import InputPoints, PointValidator
from converter.runtime.runner import Runner
from converter.runtime.sessions import LoadedSession
from converter.system.cores import count_usable_cores
from converter.tables import decode_points

if TYPE_CHECKING:
    from converter.neighbors.sklearn_search import SklearnSearch
    from converter.runtime.inverse import InverseMap

MAX_RANKED_NEIGHBORS = 1000  # The time to keep a ranking sorted grows with the square of this.


@dataclass(slots=True)
class Embedded:
    """The result of `Embedder.embed` for N points.

    Attributes
    ----------
    embeddings
        The coordinates, (N, C).
    distances
        Each point's distance to the nearest training point, (N,). None for an mlp model.
    spacing
        The unit of `novelty`.
    predictions
        Labels or values, (N,) or (N, targets), if they were requested.
    probabilities
        (N, classes), in the order of the model's classes, if the predictor gives them.
    neighbor_distances, neighbor_indices
        The nearest training points along the manifold, (N, n_neighbors), if they were requested.
    """

    embeddings: Floats
    distances: Floats | None = None
    spacing: float | None = None
    predictions: NDArray[Any] | None = None
    probabilities: Floats | None = None
    neighbor_distances: Floats | None = None
    neighbor_indices: Indices | None = None

    @classmethod
    def concatenate_rows(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`, in order."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in cls.__dataclass_fields__
            if isinstance(getattr(parts[0], name), np.ndarray)
        }
        return cls(spacing=parts[0].spacing, **arrays)

    @property
    def novelty(self) -> Floats | None:
        """Above 1, a point is further from the training data than 99% of that data's points."""
        return None if self.distances is None or not self.spacing else self.distances / self.spacing

    def __len__(self) -> int:
        return len(self.embeddings)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(
            self.embeddings[rows],
            None if self.distances is None else self.distances[rows],
            self.spacing,
            None if self.predictions is None else self.predictions[rows],
            None if self.probabilities is None else self.probabilities[rows],
            None if self.neighbor_distances is None else self.neighbor_distances[rows],
            None if self.neighbor_indices is None else self.neighbor_indices[rows],
        )


class Interpolation(NamedTuple):
    """A straight line of embeddings (steps, C), and the points (steps, F) along it."""

    points: NDArray[Any]
    embeddings: Floats


class Embedder:
    """Embeds points with onnxruntime. Threads may share it, and a pickle holds the whole model.

    Parameters
    ----------
    source
        A fitted estimator, a model file, or the `.onnx` file that `isomap convert` wrote.
    device
        "auto", "cpu" or "cuda".
    threads
        The most threads for one call. By default, the cores that the process may use.

    Raises
    ------
    ModelError
        If the model cannot be read, converted or verified.
    DeviceError
        If `device` is "cuda" and CUDA is unusable.
    """

    def __init__(self, source: object, *, device: str = "auto", threads: int | None = None) -> None:
        self._device, self._threads = device, threads
        if isinstance(source, str | os.PathLike) and _is_onnx_file(Path(source)):
            self._open_graph(Path(source))
            return
        from converter.export.conversion import convert

        with _create_temporary_directory() as directory:
            convert(source, Path(directory, "model.onnx"), external_data=True)
            self._open_graph(Path(directory, "model.onnx"))

    def _open_graph(self, path: Path) -> None:
        self._loaded = loaded = LoadedSession(path, self._device)
        metadata = loaded.metadata
        if METADATA_KEY not in metadata:
            raise ModelError(f"{path.name} is not a converted Isomap; use `isomap convert`")
        self.info = ModelInfo.model_validate_json(metadata[METADATA_KEY])
        self.provider: str = loaded.session.get_providers()[0]
        self.device_reason = loaded.device_reason
        self._has_distances = any(each.name == "distance" for each in loaded.session.get_outputs())
        self._request = (
            OutputRequest(("embedding", "distance")) if self._has_distances else EMBEDDING
        )
        self._validator = PointValidator(self.info)
        tied_share = 1 if protocol.ALWAYS_SEARCH_KEY in metadata else self.info.tied_share or 0
        load_search = partial(_load_search, loaded.files)
        self._passes = Passes(
            loaded, tied_share, load_search, partial(load_search, protocol.VOTERS)
        )
        threads = self._threads or (None if self.provider == CPU else 1)
        self._runner = Runner(self._passes, self.info, threads)

    def __getstate__(self) -> tuple[object, ...]:
        # Pickle protocol 5 passes arrays on without a copy.
        files = {name: np.frombuffer(data, np.uint8) for name, data in self._loaded.files.items()}
        return self._device, self._threads, files

    def __setstate__(self, state: tuple[str, int | None, dict[str, bytes]]) -> None:
        self._device, self._threads, files = state
        with _create_temporary_directory() as directory:
            for name, data in files.items():
                Path(directory, name).write_bytes(data)
            self._open_graph(Path(directory, next(iter(files))))

    @property
    def kernel_reason(self) -> str | None:
        """Why standard operators run in place of the CPU kernels, or None if the kernels run."""
        self._loaded.refresh_kernels()
        return self._loaded.kernel_reason

    def transform(self, X: Any) -> Floats:
        """Embed points.

        Parameters
        ----------
        X
            An array, a list of rows, a DataFrame, a pyarrow table or a sparse matrix.

        Returns
        -------
        ndarray
            The coordinates, float64 of shape (N, C).

        Raises
        ------
        PointsError
            If a row is invalid or has no embedding.
        """
        [embeddings] = self._compute_outputs(X, EMBEDDING)
        return embeddings if all_finite(embeddings) else self.embed(X).embeddings  # This raises.

    def embed(
        self, X: Any, *, predict: bool = False, n_neighbors: int = 0, partial: bool = False
    ) -> Embedded:
        """Like `transform`, and also return each point's novelty.

        Parameters
        ----------
        predict
            Also return the predictions of the pipeline's last step.
        n_neighbors
            Also return so many nearest training points, as `kneighbors` does.
        partial
            Do not raise for a valid row that has no embedding. Its coordinates are NaN, and its
            other results are arbitrary.
        """
        request = self._create_request(predict, n_neighbors)
        result = self._create_result(self._compute_outputs(X, request), request)
        return result if partial else self.validate_embeddings(result)

    def kneighbors(self, X: Any, n_neighbors: int = 10) -> tuple[Floats, Indices]:
        """Find the training points that are nearest to each row of `X` along the manifold.

        Returns
        -------
        distances, indices
            Both (N, n_neighbors), nearest first. Equal distances are in the order of their indices.

        Raises
        ------
        ModelError, PointsError
            As `require_neighbor_search` and `transform` do.
        """
        self.require_neighbor_search(n_neighbors)
        result = self.embed(X, n_neighbors=n_neighbors)
        assert result.neighbor_distances is not None
        assert result.neighbor_indices is not None
        return result.neighbor_distances, result.neighbor_indices

    def kneighbors_of_rows(self, rows: Any, n_neighbors: int = 10) -> tuple[Floats, Indices]:
        """Like `kneighbors`, for the training points at `rows`, which find themselves too."""
        self.require_neighbor_search(n_neighbors)
        rows, count = np.ravel(rows), self.info.n_samples
        if rows.dtype.kind not in "iu" or not (rows.size and 0 <= rows.min() <= rows.max() < count):
            raise PointsError(
                f"rows must be integers from 0 to {count - 1}; got {rows[:8].tolist()}"
            )
        request = OutputRequest((), n_neighbors)
        [ranking] = self._passes.run_training_rows(rows, self.info.n_features, request)
        return ranking[:, :n_neighbors], ranking[:, n_neighbors:].astype(np.int64)

    def require_neighbor_search(self, n_neighbors: int) -> None:
        """Check that `kneighbors` can run with `n_neighbors`.

        Raises
        ------
        ModelError
            If the model lacks the geodesics between all of its training points.
        PointsError
            If `n_neighbors` is out of range.
        """
        if self.info.is_learned or self.info.n_landmarks:
            kind = "an mlp" if self.info.is_learned else "a landmark"
            raise ModelError(
                f"{kind} model does not hold the geodesic distances to all training points; "
                "search an exact model"
            )
        if not self._passes.can_rank:
            raise ModelError("this file predates the neighbor search; convert the model again")
        limit = min(self.info.n_samples, MAX_RANKED_NEIGHBORS)
        if not isinstance(n_neighbors, int | np.integer) or not 1 <= n_neighbors <= limit:
            raise PointsError(f"n_neighbors must be from 1 to {limit}; got {n_neighbors!r}")

    @cached_property
    def training_ids(self) -> NDArray[np.str_] | None:
        """The id of each training row, if the model has ids."""
        return self._read_row_annotations(protocol.IDS_KEY)

    @cached_property
    def training_labels(self) -> NDArray[np.str_] | None:
        """The label of each training row, if the model has labels."""
        return self._read_row_annotations(protocol.LABELS_KEY)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the labels or values that the pipeline's last step gives for `X`.

        Raises
        ------
        ModelError
            If the model has no predictor.
        """
        predictions = self.embed(X, predict=True).predictions
        assert predictions is not None
        return predictions

    def predict_proba(self, X: Any) -> Floats:
        """Return the probabilities (N, K) of `info.prediction.classes` for `X`.

        Raises
        ------
        ModelError
            If the model's predictor gives no probabilities.
        """
        self.info.require_predictor(probabilities=True)
        probabilities = self.embed(X, predict=True).probabilities
        assert probabilities is not None
        return probabilities

    def inverse_transform(self, embeddings: Any) -> NDArray[Any]:
        """Return points (N, F) whose embeddings are about `embeddings` (N, C).

        If the model takes text, the result is an array of objects.

        Raises
        ------
        ModelError
            If the model holds no training points.
        """
        return self._decode_categories(self._invert_embeddings(embeddings))

    def interpolate(self, start: Any, end: Any, steps: int = 10) -> Interpolation:
        """Return `steps` points along the manifold from `start` to `end`, both included.

        Raises
        ------
        PointsError
            If `steps` is below 2, or an end is not one valid point.
        """
        inverse = self._inverse
        if steps < 2:
            raise PointsError(f"steps is {steps}; it counts both ends, so give 2 or more")
        endpoints = self._embed_endpoint("start", start), self._embed_endpoint("end", end)
        points, embeddings = zip(*endpoints, strict=True)
        line = np.linspace(*embeddings, steps)
        path = inverse.pin_endpoints(self._invert_embeddings(line), np.array(points))
        return Interpolation(self._decode_categories(path), line)

    def validate_points(self, X: Any) -> Floats:
        """Return `X` as the float64 matrix (N, F) that the graph takes.

        Raises
        ------
        PointsError
            For the first invalid row.
        """
        if self._validator.try_validate(X, self._runner.max_inline_rows):
            return X  # type: ignore[no-any-return]
        points = InputPoints(X, self.info)
        return points.read_rows(0, points.row_count)

    def embed_validated(
        self, points: Floats, *, predict: bool = False, n_neighbors: int = 0
    ) -> Embedded:
        """Embed the result of `validate_points`. A row without an embedding is NaN."""
        request = self._create_request(predict, n_neighbors)
        outputs = self._runner.run_dense(
            len(points), lambda start, stop: points[start:stop], request
        )
        return self._create_result(outputs, request)

    def embed_if_quick(
        self, points: Floats, *, predict: bool = False, n_neighbors: int = 0
    ) -> Embedded | None:
        """Like `embed_validated`, on this thread and in a time bounded by the row count.

        Returns None if a row needs a long search or scikit-learn's.
        """
        request = self._create_request(predict, n_neighbors)
        outputs = self._passes.run_if_quick(points, request)
        return None if outputs is None else self._create_result(outputs, request)

    def validate_embeddings(self, result: Embedded) -> Embedded:
        """Return `result` unchanged.

        Raises
        ------
        PointsError
            For the first row that has no embedding, with the cause.
        """
        if all_finite(result.embeddings):
            return result
        row = int(np.isfinite(result.embeddings).all(axis=1).argmin())
        distance = np.inf if result.distances is None else float(result.distances[row])
        raise PointsError(_explain_missing_embedding(self.info, distance), row)

    def _compute_outputs(self, X: Any, request: OutputRequest) -> Outputs:
        if self._validator.try_validate(X, self._runner.max_inline_rows):
            return self._passes(X, request)
        points = InputPoints(X, self.info)
        if self._passes.accepts_sparse and hasattr(X, "tocsr"):
            return self._runner.run_sparse(points.row_count, points.read_sparse_rows, request)
        return self._runner.run_dense(points.row_count, points.read_rows, request)

    def _create_request(self, predict: bool, n_neighbors: int) -> OutputRequest:
        if not (predict or n_neighbors):
            return self._request
        if n_neighbors:
            self.require_neighbor_search(n_neighbors)
        prediction_names = self.info.require_predictor().shapes if predict else ()
        return OutputRequest((*self._request.names, *prediction_names), n_neighbors)

    def _create_result(self, outputs: Outputs, request: OutputRequest) -> Embedded:
        """The outputs are in the order of the fields, except that a network has no distances."""
        if not self._has_distances:
            return Embedded(outputs[0], None, None, *outputs[1:])
        result = Embedded(
            outputs[0], outputs[1], self.info.spacing, *outputs[2 : len(request.names)]
        )
        if count := request.n_neighbors:
            result.neighbor_distances = outputs[-1][:, :count].copy()
            # A row without an embedding has no ranking.
            result.neighbor_indices = np.fmin(
                outputs[-1][:, count:], self.info.n_samples - 1
            ).astype(np.int64)
        return result

    def _read_row_annotations(self, key: str) -> NDArray[np.str_] | None:
        from converter.runtime.attachments import read_attachment

        if key not in self._loaded.metadata:
            return None
        return np.array(json.loads(read_attachment(self._loaded.files, key).tobytes()))

    def _invert_embeddings(self, embeddings: Any) -> Floats:
        shape = {"n_features": self.info.n_components, "metric": self.info.metric}
        plain = ModelInfo.model_construct(feature_names=None, allows_missing=False, **shape)  # type: ignore[arg-type]
        return self._inverse(InputPoints(embeddings, plain), self._threads or count_usable_cores())

    def _decode_categories(self, points: Floats) -> NDArray[Any]:
        if not (features := self.info.text_features):
            return points
        decoded = decode_points(points.astype(np.float64), features)
        return np.array(decoded, "O").reshape(points.shape)

    def _embed_endpoint(self, name: str, point: Any) -> tuple[Floats, Floats]:
        if hasattr(point, "to_frame"):  # A DataFrame's row, with its column names.
            point = point.to_frame().T
        elif hasattr(point, "toarray"):
            point = point.toarray()
        try:
            rows = self.validate_points(point if len(getattr(point, "shape", ())) == 2 else [point])
            if len(rows) != 1:
                raise PointsError(f"has {len(rows)} rows; give one point")
            return rows[0], self.transform(rows)[0]
        except PointsError as error:
            raise PointsError(f"{name!r} {error.problem}") from None

    @cached_property
    def _inverse(self) -> "InverseMap":
        if get_metric_traits(self.info.metric).precomputed:
            raise ModelError(
                "a model with metric='precomputed' has no input space to map back to; "
                "fit on the points themselves"
            )
        if self.info.is_learned:
            raise ModelError(
                "an mlp model holds no training points to map back to; use the exact one"
            )
        from converter.runtime.attachments import INVERSE_KEY, read_attachment
        from converter.runtime.inverse import InverseMap

        return InverseMap(*read_attachment(self._loaded.files, INVERSE_KEY))


def _load_search(files: MappedFiles, key: str | None = None) -> "SklearnSearch":
    from converter.neighbors.sklearn_search import SklearnSearch
    from converter.runtime.attachments import SEARCH_KEY, read_attachment

    return SklearnSearch(*read_attachment(files, key or SEARCH_KEY), is_reference=False)


def _explain_missing_embedding(info: ModelInfo, distance: float) -> str:
    """The text never gives `distance` to a training point, which would locate that point."""
    if distance < 0:
        return f"holds the negative distance {distance:.6g}; distances are 0 or more"
    if not distance < UNREACHABLE**0.5 / 2:
        return (
            "has no distance to the training data: its values overflow, or the metric or a step is "
            "undefined for them, as a logarithm is below zero"
        )
    if info.radius is not None and distance > info.radius:
        return (
            f"has no neighbour within the radius {info.radius:.6g}; fit with a larger radius, or "
            "with n_neighbors"
        )
    traits = get_metric_traits(info.metric)
    if (traits.precomputed or traits.allows_missing) and distance < 1e9 * (info.spacing or 1):
        return f"has a distance to fewer than {info.n_neighbors} training points; give more values"
    if distance < 1e3 * (info.spacing or 1):
        return "has coordinates for which a step after the Isomap is undefined"
    return "is too far from the training data to embed; check its units"


def _is_onnx_file(path: Path) -> bool:
    """Protobuf starts with the IR version's tag, which no pickle, zip or compressed file does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(1) == b"\x08"


def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Files in it stay readable after its deletion, as they are memory-mapped."""
    return tempfile.TemporaryDirectory(prefix="isomap-", ignore_cleanup_errors=True)
