"""Images rendered from a known number of degrees of freedom, as rows of pixels.

Each renderer varies the first `dimension` of the parameters that its docstring lists.
"""

import numpy as np
from scipy.spatial.transform import Rotation

# The center, radii and brightness of the skull, nose, chin, eyes and ears.
_HEAD_ELLIPSOIDS = [
    ((0, 0, 0), (0.62, 0.85, 0.7), 1),
    ((0, -0.05, 0.68), (0.11, 0.2, 0.22), 1),
    ((0, -0.55, 0.3), (0.33, 0.3, 0.33), 1),
    *(((side * 0.25, 0.2, 0.56), (0.13, 0.08, 0.1), 0.2) for side in (-1, 1)),
    *(((side * 0.62, 0, 0), (0.1, 0.2, 0.1), 0.8) for side in (-1, 1)),
]


def _sample_parameters(image_count, dimension, parameter_count, seed, side):
    """Return parameters in [-1, 1], zero after the first `dimension`, and the pixels' x and y."""
    parameters = np.random.default_rng(seed).uniform(-1, 1, (parameter_count, image_count, 1))
    parameters[dimension:] = 0
    return parameters, np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j].reshape(2, -1)


def render_heads(image_count, dimension=3, seed=0, side=32):
    """Ray-cast a shaded head. The parameters are yaw, light direction and pitch."""
    (yaw, light, pitch), (x, y) = _sample_parameters(image_count, dimension, 3, seed, side)
    rotations = Rotation.from_euler("yx", np.hstack([1.2 * yaw, 0.4 * pitch])).as_matrix()
    origins, rays = np.column_stack([x, y, 0 * x]) @ rotations, rotations[:, None, 2]
    light_directions = np.hstack([np.sin(light), 0 * light, np.cos(light)])[:, None] @ rotations
    images, depth_buffer = np.zeros((image_count, len(x))), np.full((image_count, len(x)), -np.inf)
    for center, radii, brightness in _HEAD_ELLIPSOIDS:
        origin, ray = (origins - center) / radii, rays / radii
        a, b, c = (ray * ray).sum(2), (origin * ray).sum(2), (origin * origin).sum(2) - 1
        depth = (np.sqrt(np.maximum(b * b - a * c, 0)) - b) / a
        normal = (origin + depth[..., None] * ray) / radii
        shade = (normal * light_directions).sum(2).clip(0) / np.linalg.norm(normal, axis=2)
        is_visible = (b * b > a * c) & (depth > depth_buffer)
        images[is_visible] = brightness * shade[is_visible]
        depth_buffer[is_visible] = depth[is_visible]
    return images


def render_spots(image_count, dimension=2, seed=0, side=24):
    """Render a Gaussian spot. The parameters are x, y, size and aspect ratio."""
    (center_x, center_y, size, aspect), (x, y) = _sample_parameters(
        image_count, dimension, 4, seed, side
    )
    width, height = 0.35 * np.exp(0.4 * (size + aspect)), 0.35 * np.exp(0.4 * (size - aspect))
    return np.exp(-(((x - 0.3 * center_x) / width) ** 2 + ((y - 0.3 * center_y) / height) ** 2) / 2)


def render_bars(image_count, dimension=2, seed=0, side=24):
    """Render a bar with soft edges. The parameters are angle, offset and width."""
    (angle, shift, width), (x, y) = _sample_parameters(image_count, dimension, 3, seed, side)
    distance = x * np.cos(0.5 * angle) + y * np.sin(0.5 * angle) - 0.25 * shift
    return (1 - np.tanh(10 * (abs(distance) - 0.4 - 0.2 * width))) * (np.hypot(x, y) < 1)


def render_arms(image_count, dimension=2, seed=0, side=32):
    """Render five arms around a hub. The parameters are their angles."""
    angles, (x, y) = _sample_parameters(image_count, dimension, 5, seed, side)
    radius, rest_angles = np.hypot(x, y), np.linspace(0, 2 * np.pi, 6)[:5, None, None]
    alignment = np.cos(np.arctan2(y, x) - rest_angles - 0.35 * angles)
    return np.exp(25 * (alignment - 1)).max(axis=0) * (radius < 1)
