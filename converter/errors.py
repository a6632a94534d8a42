"""The exceptions that the library raises for invalid input."""


class IsomapError(ValueError):
    """The base class. A message states the cause, the value received and the remedy."""


class ModelError(IsomapError):
    """A model cannot be read or converted, or does not support the requested operation."""


class DeviceError(IsomapError):
    """The requested device cannot run the model."""


class PointsError(IsomapError):
    """Points cannot be read or embedded.

    Parameters
    ----------
    problem : str
        The message. If `row` is given, it is the predicate of a sentence that starts "row N".
    row : int, optional
        The zero-based index of the invalid row.
    """

    def __init__(self, problem: str, row: int | None = None) -> None:
        super().__init__(problem, row)
        self.problem = problem
        self.row = row

    def __str__(self) -> str:
        return self.problem if self.row is None else f"row {self.row} {self.problem}"
