"""CSV and other delimited text.

`layout` and `header` find the table in a sample of the first lines, with Python's csv module.
`reader` then parses the whole file with pyarrow.
"""

from converter.tables.formats.csv.reader import read_cells
from converter.tables.formats.csv.writer import open_tsv_writer, open_writer

__all__ = ["open_tsv_writer", "open_writer", "read_cells"]
