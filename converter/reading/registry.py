"""The entries of the tables of supported classes, and the check that makes reading fail closed.

An entry classifies every public attribute that scikit-learn 0.24 to `LATEST_RELEASE` saves for its
classes: current and removed constructor parameters, and those that a base class sets. An estimator
with any other parameter is refused, because that parameter might change its output.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.reading.stubs import ObjectStub, format_value, get_qualified_name

LATEST_RELEASE = (1, 10)  # the newest scikit-learn whose source the tables were compared with
_PARAMETER_TYPES = (str, int, float, np.generic, type(None))
_is_stored = ContextVar("is_stored", default=False)


@contextmanager
def accept_scalar_metadata() -> Iterator[None]:
    """Ignore every unknown attribute in a file of a release up to `LATEST_RELEASE`.

    This is for the files in a store, which an earlier version of this project accepted.
    """
    token = _is_stored.set(True)
    try:
        yield
    finally:
        _is_stored.reset(token)


@dataclass(frozen=True)
class EstimatorReader[Result]:
    """How to read a group of estimator classes. Lists of names are separated by spaces.

    Parameters
    ----------
    classes
        The class names.
    read
        Converts the stub of a fitted estimator.
    handled
        Parameters that affect inference, and that `read` reproduces or refuses.
    ignored
        Parameters that affect only `fit`, speed or logging.
    choices
        Parameters that `read` reproduces for the listed values. Any other value is refused.
    keywords
        The attribute that lists the constructor's extra keyword arguments, which only affect `fit`.
    package
        The top-level package of the classes.
    """

    classes: str
    read: Callable[[Any], Result]
    handled: str = ""
    ignored: str = ""
    choices: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    keywords: str = ""
    package: str = "sklearn"

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset([*self.handled.split(), *self.ignored.split(), *self.choices])

    def __call__(self, estimator: ObjectStub) -> Result:
        """Validate the parameters of `estimator`, and read it.

        Raises
        ------
        ModelError
            If it has an unknown parameter or an unsupported value, or if `read` refuses it.
        """
        known_names = self.parameters.union(estimator.get(self.keywords, ()))
        for name in estimator.state if isinstance(estimator.state, dict) else ():
            is_public = not (name.startswith("_") or name.endswith("_"))
            if is_public and name not in known_names and not _is_metadata(estimator, name):
                raise ModelError(
                    f"the {estimator.class_name} has the unknown parameter {name!r:.60}, which may "
                    "change its output; upgrade isomap-service, or fit with scikit-learn "
                    f"{'.'.join(map(str, LATEST_RELEASE))} or earlier. If your own code set this "
                    "attribute, delete it before you save the model"
                )
        for name, choices in self.choices.items():
            if name in estimator and estimator[name] not in choices:
                raise ModelError(
                    f"the {estimator.class_name} has {name}={format_value(estimator[name])}, which "
                    f"is not supported; fit it again with {' or '.join(map(repr, choices))}"
                )
        return self.read(estimator)


class ReaderTable[Result](dict[str, EstimatorReader[Result]]):
    """A mapping from "package.ClassName" to the entry of `readers` that lists the class."""

    def __init__(self, *readers: EstimatorReader[Result]) -> None:
        super().__init__(
            (f"{reader.package}.{name}", reader)
            for reader in readers
            for name in reader.classes.split()
        )

    @property
    def class_names(self) -> list[str]:
        return sorted(name.partition(".")[2] for name in self)

    def supports_class(self, value: object) -> bool:
        """Return whether `value` is the stub of a class in this table."""
        return get_qualified_name(value) in self

    def read_estimator(self, estimator: ObjectStub) -> Result:
        """Validate and read `estimator`, whose class must be in this table."""
        return self[get_qualified_name(estimator)](estimator)


class UnsupportedClassError(ModelError):
    """No table lists the class of an estimator.

    Parameters
    ----------
    subject, remedy
        The start of the message, which names the class, and its advice.
    section
        The section of the manual's page on models that lists the supported classes.
    """

    def __init__(self, subject: str, remedy: str, section: str) -> None:
        super().__init__(subject, remedy, section)

    def __str__(self) -> str:
        subject, remedy, section = self.args
        return f"{subject} is not supported; {remedy}. See docs/models.md#{section}"


def _is_metadata(estimator: ObjectStub, name: str) -> bool:
    """Return whether the attribute is user data, as after `model.feature_names = [...]`.

    A file does not distinguish that from a parameter. So it must be a collection or an object,
    unlike a typical parameter, and the release must be one whose parameters are all listed.
    """
    is_scalar = isinstance(estimator.state[name], _PARAMETER_TYPES)
    return (not is_scalar or _is_stored.get()) and estimator.release[:2] <= LATEST_RELEASE
