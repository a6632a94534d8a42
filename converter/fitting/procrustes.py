"""The rigid transform between two embeddings of the same points."""

from scipy.linalg import orthogonal_procrustes

from converter.model.arrays import Floats


def solve_procrustes(source: Floats, target: Floats) -> tuple[Floats, Floats]:
    """Return the `rotation` and `shift` that minimize `source @ rotation + shift - target`."""
    source_center, target_center = source.mean(axis=0), target.mean(axis=0)
    rotation, _ = orthogonal_procrustes(source - source_center, target - target_center)
    return rotation, target_center - source_center @ rotation
