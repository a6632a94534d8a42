"""Table input and output, shared by the service, the command and fitting.

    file or body --reader--> CellBatch --> Batch --Embedder--> Reply --writer--> file or body

`formats/` finds the table and its header in a file, and yields its cells. `schema/` decides what
each column is, and parses numbers and categories. `points` builds a model's input from the cells,
and `training` a `Dataset` for fitting. `Embedder` checks that the points are finite.

pyarrow is imported by the first format that needs it, so JSON and `.npy` work without it.
"""

from converter.tables.batch import Batch, Matrix, locate_row_errors
from converter.tables.dataset import Dataset
from converter.tables.formats import (
    FORMATS,
    JSON,
    PARQUET,
    Format,
    encode_reply,
    find_format_by_media_type,
    format_of_path,
    open_writer,
)
from converter.tables.formats.json import JsonBody
from converter.tables.limits import DEFAULT_LIMITS, LimitError, Limits
from converter.tables.messages import format_names
from converter.tables.reading import read_batches, read_dataset, read_points
from converter.tables.reply import Reply
from converter.tables.schema.categories import (
    decode_categories,
    decode_points,
    encode_categories,
    mark_encoded,
)
from converter.tables.schema.columns import Shape, select_columns
from converter.tables.schema.names import deduplicate_names
from converter.tables.schema.roles import ColumnChoice, ColumnKind, ColumnRole, RoleName

__all__ = [
    "DEFAULT_LIMITS",
    "FORMATS",
    "JSON",
    "PARQUET",
    "Batch",
    "ColumnChoice",
    "ColumnKind",
    "ColumnRole",
    "Dataset",
    "Format",
    "JsonBody",
    "LimitError",
    "Limits",
    "Matrix",
    "Reply",
    "RoleName",
    "Shape",
    "decode_categories",
    "decode_points",
    "deduplicate_names",
    "encode_categories",
    "encode_reply",
    "find_format_by_media_type",
    "format_names",
    "format_of_path",
    "locate_row_errors",
    "mark_encoded",
    "open_writer",
    "read_batches",
    "read_dataset",
    "read_points",
    "select_columns",
]
