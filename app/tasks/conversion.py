"""Tasks that read a stored model and convert, compare, approximate or export it."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from converter.comparison.schema import Alignment, Changes
from converter.errors import ModelError
from converter.model.info import Method, ModelInfo
from converter.system.execution import ProgressCallback

if TYPE_CHECKING:
    from converter.model.fitted import Model

INFO_FILENAME = "info.json"


class ConversionResult(NamedTuple):
    """The fields that a conversion contributes to a version's record."""

    info: ModelInfo
    changes: Changes | None = None
    alignment: Alignment | None = None


def read_source(
    source: Path, alignment: Alignment | None, *, max_unpacked_bytes: int, is_stored: bool = False
) -> "Model":
    """Read a model file as data.

    Parameters
    ----------
    source
        The file.
    alignment
        The rotation and shift to apply to the model's embedding, if any.
    max_unpacked_bytes
        The limit on the file's decompressed size.
    is_stored
        Whether the file is already a version, which stricter checks must not make unreadable.
    """
    from converter.reading import accept_scalar_metadata, read_model

    with accept_scalar_metadata() if is_stored else nullcontext():
        model = read_model(source, max_unpacked_bytes=max_unpacked_bytes)
    return _apply_alignment(model, alignment) if alignment else model


def _apply_alignment(model: "Model", alignment: Alignment) -> "Model":
    from converter.model.fitted import align_model

    return align_model(model, np.array(alignment.rotation), np.array(alignment.shift))


def join_pipeline_files(paths: list[Path], output_path: Path) -> None:
    """Write the files of a pipeline's steps, in order, to the zip archive `output_path`."""
    from converter.reading import join_files

    join_files(paths, output_path)


def convert_model(model: "Model", output_path: Path) -> ConversionResult:
    """Write the verified graph to `output_path`, with its data and `INFO_FILENAME` beside it."""
    from converter.export import conversion

    info = conversion.convert(model, output_path, external_data=True)
    output_path.with_name(INFO_FILENAME).write_text(info.model_dump_json())
    return ConversionResult(info)


def convert_refit(
    model: "Model", output_path: Path, *, active_graph: Path | None, active_number: int, align: bool
) -> ConversionResult:
    """Convert a model, and compare it with the active version.

    Parameters
    ----------
    model, output_path
        As for `convert_model`.
    active_graph
        The active version's ONNX file, or None if it cannot be built.
    active_number
        The active version's number.
    align
        Whether to align the model with the active version before converting it.

    Raises
    ------
    ModelError
        If `align` is set and the versions cannot be aligned.
    """
    from converter import Embedder
    from converter.comparison.changes import compare_models, find_alignment, sample_training_points

    active = alignment = None
    # A corrupt or concurrently deleted version must not prevent its replacement.
    with suppress(ModelError, FileNotFoundError):
        active = Embedder(active_graph, device="cpu") if active_graph else None
    if active is None:
        if align:
            raise ModelError(
                f"version {active_number} is damaged or has just been deleted, so nothing can be "
                "aligned with it; send the model again, or leave out 'align'"
            )
        summary = f"The maps cannot be compared, as version {active_number} does not load."
        changes = Changes(compared_with=active_number, summary=summary)
        return ConversionResult(convert_model(model, output_path).info, changes)
    points = sample_training_points(model)
    if align:
        alignment = find_alignment(active, Embedder(model, device="cpu"), points, active_number)
        model = _apply_alignment(model, alignment)
    info = convert_model(model, output_path).info
    changes = compare_models(active, Embedder(output_path, device="cpu"), points, active_number)
    return ConversionResult(info, changes, alignment)


def compact_model(
    source: Path, output_path: Path, *, method: Method, tolerance: float, progress: ProgressCallback
) -> dict[str, Any] | None:
    """Write an approximation of the model file `source` to `output_path`, as an archive.

    `method`, `tolerance` and `progress` are as for `converter.compact`.

    Returns
    -------
    dict or None
        The fields of the model's `Approximation`: its measured errors.
    """
    from converter import compact
    from converter.reading import accept_scalar_metadata

    with accept_scalar_metadata():
        model = compact(source, method, tolerance, progress=progress)
    save_model(model, output_path)
    return model.approximation.model_dump() if model.approximation else None


def save_model(model: "Model", output_path: Path) -> None:
    """Write `model` to `output_path` in the `.isomap` format."""
    from converter import archive

    archive.save(model, output_path)


def pack_graph(graph_path: Path, output_path: Path) -> None:
    """Write a graph and its external data as one file: ONNX, or above 2 GB a zip archive."""
    from converter.export import conversion

    conversion.pack_model(graph_path, output_path)
