"""The task that converts an uploaded table of ids and labels to its stored form."""

from pathlib import Path
from typing import Any


def store_annotations(table_path: Path, **options: Any) -> Path:
    """Write the annotations in `table_path` beside it, as an archive, and return that path.

    `options` are those of `read_annotations`.
    """
    from converter import archive
    from converter.tables.annotations import read_annotations

    output_path = table_path.with_name("labels.isomap")
    archive.save(read_annotations(table_path, **options), output_path)
    return output_path
