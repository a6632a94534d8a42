"""Seeded samples of manifolds whose geometry is known."""

import numpy as np
from sklearn.datasets import make_swiss_roll


def make_roll(point_count, seed=0, noise=0.0, hole=False):
    """Sample a swiss roll in three dimensions."""
    return make_swiss_roll(point_count, noise=noise, hole=hole, random_state=seed)[0]


def unroll_points(points):
    """Return the arc length and the height of `points` on a swiss roll without noise."""
    angle = np.hypot(points[:, 0], points[:, 2])
    return np.column_stack([(angle * np.hypot(1, angle) + np.arcsinh(angle)) / 2, points[:, 1]])


def make_cube(point_count, dimension=2, seed=0):
    """Sample a unit cube of `dimension` dimensions, rotated into 20 features."""
    rng = np.random.default_rng(seed)
    points = rng.random((point_count, dimension))
    return points @ np.linalg.qr(rng.normal(size=(20, dimension)))[0].T


def make_sphere(point_count, dimension=2, seed=0):
    """Sample the unit sphere in `dimension + 1` features."""
    points = np.random.default_rng(seed).normal(size=(point_count, dimension + 1))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def make_helix(point_count, seed=0):
    """Sample three turns of a helix."""
    angle = np.random.default_rng(seed).uniform(0, 6 * np.pi, point_count)
    return np.column_stack([np.cos(angle), np.sin(angle), angle / 4])


def make_fishbowl(point_count, seed=0):
    """Return the stereographic projection of a uniform disc onto a sphere, and the disc."""
    radius = 4 * np.sqrt(np.random.default_rng(seed + 1).random((point_count, 1)))
    disc = make_sphere(point_count, 1, seed) * radius
    squared_radius = np.square(disc).sum(axis=1, keepdims=True)
    return np.hstack([disc, squared_radius]) / (1 + squared_radius), disc


def make_curved_surface(point_count, feature_count, seed=0):
    """Sample a noisy, curved square. `feature_count` fixes the surface, and `seed` the sample."""
    surface_rng, rng = np.random.default_rng(feature_count), np.random.default_rng(seed)
    angles = rng.uniform(-1, 1, (point_count, 2)) @ surface_rng.normal(size=(2, feature_count))
    phases = surface_rng.uniform(0, 6, feature_count)
    return np.sin(angles + phases) + rng.normal(0, 0.01, (point_count, feature_count))
