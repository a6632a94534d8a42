"""The probe points that a converted file carries, with scikit-learn's embedding of them."""

import base64
import io

import numpy as np
import onnxruntime

from converter.model.arrays import Floats
from converter.model.info import BOUND, NOISE, PROBES_KEY

_MAX_PROBE_BYTES = 2**15


def compute_row_errors(actual: Floats, expected: Floats, std: Floats, noise: float) -> Floats:
    """Return each row's largest `|actual - expected| / (std + |expected|)`.

    A component whose `std` is below `noise` times the largest is ignored. The error of a row that
    is not finite is infinite.
    """
    is_significant = std > noise * std.max()
    errors = abs(actual - expected)[:, is_significant] / (std + abs(expected))[:, is_significant]
    return np.where(np.isfinite(actual).all(axis=1), errors.max(axis=1, initial=0), np.inf)


def encode_probes(points: Floats, expected: Floats, std: Floats) -> str:
    """Encode a subset of a conversion's probes as text, for the file's metadata."""
    subset = slice(None, None, max(1, min(points.nbytes // _MAX_PROBE_BYTES, len(points) // 2)))
    buffer = io.BytesIO()
    np.savez_compressed(buffer, points=points[subset], expected=expected[subset], spread=std)
    return base64.b64encode(buffer.getvalue()).decode()


def verify_session(session: onnxruntime.InferenceSession, step: int = 1) -> float:
    """Run every `step`-th probe of the session's file, and return the largest error.

    Raises
    ------
    RuntimeError
        If an embedding misses the bound.
    """
    text = session.get_modelmeta().custom_metadata_map[PROBES_KEY]
    with np.load(io.BytesIO(base64.b64decode(text))) as probes:
        if not len(probes["points"]):
            return 0.0
        [actual] = session.run(["embedding"], {"points": probes["points"][::step]})
        errors = compute_row_errors(actual, probes["expected"][::step], probes["spread"], NOISE)
    if not (error := errors.max(initial=0)) <= BOUND:
        raise RuntimeError(f"its results are off by {error:.2g}, over the bound of {BOUND:g}")
    return float(error)
