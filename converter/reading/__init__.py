"""Read a model file or a live estimator into the fitted type, without running any of its code.

    file --files--> pickles or skops_files --+
                                             +--> ObjectStub --pipelines--> Model
    live estimator --------------------------+

`pipelines` combines the results of `transformers`, `isomaps`, `predictors`, `boosters` and
`wrappers`. Each of those has a table of supported classes, whose entries `registry` describes.
"""

import os
from pathlib import Path
from typing import Any

from converter.model.annotations import RowAnnotations
from converter.model.fitted import Model
from converter.reading.files import join_files, read_files
from converter.reading.pipelines import build_model
from converter.reading.registry import accept_scalar_metadata
from converter.system.containers import MAX_UNPACKED_BYTES, convert_read_errors

__all__ = ["MAX_UNPACKED_BYTES", "accept_scalar_metadata", "join_files", "read_model"]


def read_model(source: object, *, max_unpacked_bytes: int = MAX_UNPACKED_BYTES) -> Model:
    """Read and validate a model.

    Parameters
    ----------
    source
        A fitted estimator, the path of a joblib, pickle, skops or `.isomap` file, or a list of
        paths that form one pipeline in that order.
    max_unpacked_bytes
        The limit on the total decompressed size of the files.

    Returns
    -------
    Model
        Its large arrays are shared with the estimator or memory-mapped from the file, so neither
        may be modified in place while the model is in use.

    Raises
    ------
    ModelError
        If the model is unsupported or damaged, or exceeds a limit.
    OSError
        If there is no disk space to decompress a file.
    """
    paths: Any = source if isinstance(source, list | tuple) and source else [source]
    with convert_read_errors():
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            return build_model(source)
        contents = read_files(list(map(Path, paths)), max_unpacked_bytes)
        model = build_model(*(part for part in contents if not isinstance(part, RowAnnotations)))
        for part in contents:
            if isinstance(part, RowAnnotations):
                model = part.annotate_model(model)
        return model
