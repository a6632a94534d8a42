"""Convert an estimator or a model file to a verified ONNX file."""

import json
import os
import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from converter.errors import ModelError
from converter.export.live_estimator import verify_live_estimator
from converter.export.probes import Probes, create_probes, measure_spacing
from converter.export.sensitivity import measure_output_gain
from converter.export.verification import VerificationResult, verify_graph, verify_steps
from converter.graph import build_graph
from converter.model.arrays import to_dense
from converter.model.fitted import FittedIsomap, Inputs, Model, Neighborhood
from converter.model.info import BOUND, FLOAT32_BOUND, METADATA_KEY, PROBES_KEY, ModelInfo
from converter.model.introspection import explain_refit_refusal, infer_fit_options
from converter.model.metric import Metric
from converter.model.predictors import NeighborVote
from converter.model.steps import Project
from converter.neighbors.sklearn_search import get_search_arguments
from converter.reading import read_model
from converter.runtime import attachments, inverse
from converter.runtime.onnx_files import get_data_path, list_files
from converter.runtime.probes import encode_probes
from converter.runtime.protocol import ALWAYS_SEARCH_KEY, IDS_KEY, LABELS_KEY, VOTERS
from converter.system.containers import release_mapped_pages

ONE_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less a reserve for the nodes

StrPath = str | os.PathLike[str]


def convert(source: object, out: StrPath, *, external_data: bool = False) -> ModelInfo:
    """Convert a model, verify the graph, and write it to a file.

    Parameters
    ----------
    source : object
        A fitted estimator, a model file, a list of model files, or the result of `read_model`.
    out : str or path
        The ONNX file to write. It is unchanged if the conversion fails.
    external_data : bool
        Write the arrays to `<out>.data`, from where they are memory-mapped. A model of over 2 GB
        is always written that way.

    Returns
    -------
    ModelInfo
        The description that the file holds.

    Raises
    ------
    ModelError
        If the model is not supported, or its graph exceeds the error bound.
    """
    out = Path(out)
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=out.parent) as directory:
        temporary_path = Path(directory, out.name)
        info = _write_verified_model(source, temporary_path)
        if external_data or not fits_one_file(temporary_path):
            get_data_path(temporary_path).replace(get_data_path(out))
        else:
            onnx.save(onnx.load(temporary_path, "protobuf"), temporary_path, "protobuf")
        temporary_path.replace(out)
    return info


def to_onnx(source: object) -> onnx.ModelProto:
    """Convert a model, verify the graph, and return it.

    Parameters
    ----------
    source : object
        As for `convert`.

    Returns
    -------
    onnx.ModelProto

    Raises
    ------
    ModelError
        As for `convert`, or if the graph is over protobuf's limit of 2 GB.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        _write_verified_model(source, path)
        if not fits_one_file(path):
            raise ModelError(
                "the graph is over protobuf's limit of 2 GB; converter.convert writes it to files"
            )
        return onnx.load(path)


def fits_one_file(path: StrPath) -> bool:
    """Return whether the ONNX file at `path` and its external data fit in one protobuf."""
    return sum(file.stat().st_size for file in list_files(Path(path))) < ONE_FILE_BYTES


def pack_model(path: StrPath, out: StrPath) -> None:
    """Write a converted model as a single file.

    Parameters
    ----------
    path : str or path
        The converted file, with or without external data.
    out : str or path
        Receives an ONNX file or, if the model is over 2 GB, a zip of its files.
    """
    files = list_files(Path(path))
    if not fits_one_file(path):
        with zipfile.ZipFile(out, "w") as archive:
            for file in files:
                archive.write(file, file.name)
    elif len(files) == 1:
        shutil.copyfile(path, out)
    else:
        onnx.save(onnx.load(path, "protobuf"), out, "protobuf")


def _write_verified_model(source: object, path: Path) -> ModelInfo:
    model = read_model(source)
    probes = create_probes(model)
    verify_steps(probes)
    verify_live_estimator(source, probes)
    tolerances = _choose_tolerances(model)

    isolated = None
    if not probes.covers_training_data:
        # No input is known that reaches the training points, so remove the input steps.
        outputs = replace(model.outputs, predictor=None) if model.inputs.join else model.outputs
        isolated_model = replace(model, inputs=Inputs(model.inputs.width), outputs=outputs)
        isolated_probes = create_probes(isolated_model)
        precision, isolated = _write_accurate_graph(isolated_probes, path, tolerances, {})
        if precision == "float64":
            tolerances = {precision: BOUND}
    precision, result = _write_accurate_graph(probes, path, tolerances, _get_attachments(model))
    if isolated is not None:
        result = result._replace(
            embedding_error=max(result.embedding_error, isolated.embedding_error),
            always_search=result.always_search or isolated.always_search,
            tied_share=isolated.tied_share,
        )

    info = _describe_model(probes, precision, result)
    rows = result.is_reproduced
    metadata = {
        METADATA_KEY: info.model_dump_json(),
        PROBES_KEY: encode_probes(probes.points[rows], probes.expected[rows], probes.std),
    }
    if result.always_search:
        metadata[ALWAYS_SEARCH_KEY] = "true"
    proto = onnx.load(path, "protobuf", load_external_data=False)
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    onnx.save(proto, path, "protobuf")
    onnx.checker.check_model(path, full_check=True)
    return info


def _choose_tolerances(model: Model) -> dict[str, float]:
    """Return the precisions to try in order, each with the error that it may have on the probes."""
    float32_tolerance = FLOAT32_BOUND / measure_output_gain(model)
    predictor = model.outputs.predictor
    # In float32, half of the training rows that lie on a threshold would cross it.
    splits_at_samples = predictor and predictor.function.splits_at_samples
    if float32_tolerance < np.finfo(np.float32).eps or splits_at_samples:
        return {"float64": BOUND}
    return {"float32": float32_tolerance, "float64": BOUND}


def _write_accurate_graph(
    probes: Probes, path: Path, tolerances: dict[str, float], attached: dict[str, object]
) -> tuple[str, VerificationResult]:
    """Write the graph of `probes.model` in the first precision that meets its tolerance."""
    model, data_path = probes.model, get_data_path(path)
    for precision, tolerance in tolerances.items():
        graph = build_graph(model, np.dtype(precision))
        for key, value in attached.items():
            attachments.write_attachment(graph, key, value)
        data_path.unlink(missing_ok=True)
        ir.save(
            graph,
            path,
            "protobuf",
            data_path.name,
            size_threshold_bytes=1024,
            alignment=4096,
            align_threshold=0,
        )
        if isinstance(model, FittedIsomap):
            release_mapped_pages(model.geodesics)  # The graph's copy is about to be mapped.
        result = verify_graph(probes, path, is_last_attempt=precision == "float64")
        if result.embedding_error <= tolerance and result.prediction_error <= tolerance:
            return precision, result
    if result.embedding_error <= BOUND and (predictor := model.outputs.predictor):
        raise ModelError(
            f"the converted {predictor.description.estimator} differs from scikit-learn by "
            f"{result.prediction_error:.2g}, over the bound of {BOUND:g}, as onnxruntime computes "
            "it in float32; put a StandardScaler before it or regularise it more, or save "
            "pipeline[:-1]"
        )
    raise ModelError(
        f"the converted model differs from scikit-learn by {result.embedding_error:.2g} of a "
        f"component's standard deviation, over the bound of {BOUND:g}; fit with a lower "
        "n_components, or on rescaled data"
    )


def _get_attachments(model: Model) -> dict[str, object]:
    """Return the values that the file carries for tie-breaking, the inverse and `kneighbors`."""
    if not isinstance(model, FittedIsomap):
        return {}
    values: dict[str, object] = {attachments.SEARCH_KEY: get_search_arguments(model)}
    if model.points is not None:
        values[attachments.INVERSE_KEY] = inverse.get_inverse_arguments(model)
    for key, texts in (IDS_KEY, model.ids), (LABELS_KEY, model.labels):
        if texts is not None and model.landmarks is None:  # Only a neighbor search reads them.
            values[key] = np.frombuffer(json.dumps(texts.tolist()).encode(), np.uint8)
    if (predictor := model.outputs.predictor) and isinstance(predictor.function, NeighborVote):
        values[VOTERS] = _get_voter_search_arguments(predictor.function, model.outputs.alignment)
    return values


def _get_voter_search_arguments(
    vote: NeighborVote, alignment: Project | None
) -> tuple[object, ...]:
    """Return the arguments of a `SklearnSearch` whose input is the graph's `embedding`."""
    inputs = Inputs(vote.points.shape[1], steps=(alignment.create_inverse(),) if alignment else ())
    metric = Metric.from_sklearn("minkowski", {"p": vote.p})
    return inputs, to_dense(vote.points), metric, Neighborhood(vote.k), vote.search


def _describe_model(probes: Probes, precision: str, result: VerificationResult) -> ModelInfo:
    model, inputs = probes.model, probes.model.inputs
    fields: dict[str, object] = {
        "n_samples": model.n_samples,
        "n_features": inputs.n_features,
        "n_components": model.n_components,
        "feature_names": inputs.feature_names,
        "side_features": inputs.side_features.tolist(),
        "text_features": inputs.text_features,
        "discrete_features": inputs.discrete_features,
        "prediction": model.outputs.predictor and model.outputs.predictor.description,
        "precision": precision,
        "verified_error": result.embedding_error,
        "tied_share": result.tied_share,
        "approximation": model.approximation,
        "refit_refusal": explain_refit_refusal(model),
    }
    if isinstance(model, FittedIsomap):
        is_optional = inputs.allows_missing(model.metric.name)
        fields |= {
            "metric": model.metric.name,
            "n_neighbors": model.neighbourhood.k,
            "radius": model.neighbourhood.radius,
            "n_landmarks": None if model.landmarks is None else len(model.landmarks),
            "spacing": measure_spacing(probes),
            "fit_options": infer_fit_options(model),
        }
    else:
        is_optional, fields["metric"] = inputs.allows_missing(""), model.metric
    fields["allows_missing"] = bool(is_optional.any())
    fields["required_features"] = np.flatnonzero(~is_optional & is_optional.any()).tolist()
    return ModelInfo.model_validate(fields)
