"""The strings that represent a missing value in a table."""

import re

MISSING_TOKENS = ("", "NA", "N/A", "#N/A", "NaN", "null", "None", "<NA>", "?")
MISSING_PATTERN = f"(?i)^({'|'.join(map(re.escape, MISSING_TOKENS))})$"


def is_missing(cell: str) -> bool:
    """Return whether the stripped `cell` is one of `MISSING_TOKENS`, in any case."""
    return bool(re.match(MISSING_PATTERN, cell))
