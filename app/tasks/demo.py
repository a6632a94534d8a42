"""The models that `--demo` serves, fitted on data that ships with scikit-learn."""

from dataclasses import replace
from pathlib import Path
from typing import Any


def fit_swiss_roll(output_path: Path) -> None:
    """Write a model of a swiss roll, labelled by the position along the roll."""
    from sklearn.datasets import make_swiss_roll

    points, position = make_swiss_roll(1500, noise=0.05, random_state=0)
    _fit_and_save(output_path, points, ("x", "y", "z"), 2, "position", position.round(2))


def fit_digits(output_path: Path) -> None:
    """Write a model of UCI's handwritten digits, by E. Alpaydin and C. Kaynak."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    _fit_and_save(output_path, digits.data, None, 8, "digit", digits.target)


def _fit_and_save(
    output_path: Path,
    points: Any,
    feature_names: tuple[str, ...] | None,
    n_components: int,
    label_name: str,
    labels: Any,
) -> None:
    from sklearn.manifold import Isomap

    from converter import archive
    from converter.model.fitted import FittedIsomap
    from converter.reading import read_model

    model = read_model(Isomap(n_neighbors=10, n_components=n_components).fit(points))
    assert isinstance(model, FittedIsomap)
    inputs = replace(model.inputs, feature_names=feature_names)
    model = replace(model, inputs=inputs, labels=labels.astype(str), label_name=label_name)
    archive.save(model, output_path)


DEMO_MODELS = {"swiss-roll": fit_swiss_roll, "digits": fit_digits}
