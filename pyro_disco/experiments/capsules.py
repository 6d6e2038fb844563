"""Render depth images of capsules, for hands and bodies. x points right, y up and z away, in mm."""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from pyro_disco.runtime.jit import compiled, inlined

_EDGE_JUMP = 25.0  # mm between neighbours, past which a sensor often gives no reading
_EDGE_DROPOUT = 0.25
_NOISE_AT_A_METRE = 1.5  # mm; it grows with the square of the depth


class Camera(NamedTuple):
    height: int
    width: int
    focal_x: float
    focal_y: float

    def project(self, points: np.ndarray) -> np.ndarray:
        """(…, 3) points as (column, row)."""
        x, y, z = np.moveaxis(points, -1, 0)
        return np.stack(
            [self.width / 2 + x * self.focal_x / z, self.height / 2 - y * self.focal_y / z], -1
        )

    def unproject(self, column: float, row: float, depth: float) -> np.ndarray:
        return depth * np.array(
            [(column - self.width / 2) / self.focal_x, (self.height / 2 - row) / self.focal_y, 1]
        )


def render(camera: Camera, ends: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The depth and the nearest capsule's number, or 0 and −1 where there is none.

    ``ends`` is (capsule, 2, 3).
    """
    nearest = ends[..., 2].min(1) - radii
    if not (nearest > 0).all():
        raise ValueError(
            "A capsule reaches behind the camera. Give positions in mm, with z as the depth."
        )
    corners = ends[:, :, None] + radii[:, None, None, None] * (
        2 * np.indices((2, 2, 2)).reshape(3, 8).T - 1
    )
    pixels = camera.project(corners)
    size = (camera.width, camera.height)
    boxes = np.stack([pixels.min((1, 2)), pixels.max((1, 2)) + 1], 1).clip(0, size).astype(np.int64)
    depth = np.zeros(size[::-1], np.float32)
    owners = np.full(size[::-1], -1, np.int16)
    _cast_rays(camera, ends.astype(float), radii.astype(float), boxes, depth, owners)
    return depth, owners


def sense(depth: np.ndarray, rng: np.random.Generator, drops_edges: bool) -> np.ndarray:
    """As a sensor reports it: noisy, in whole mm, and perhaps with holes along jumps in depth."""
    sensed = np.zeros_like(depth)
    rows = np.flatnonzero(depth.any(1))
    columns = np.flatnonzero(depth.any(0))
    if len(rows):
        window = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        true = depth[window]
        noisy = np.rint(
            true
            + _NOISE_AT_A_METRE * (true / 1000) ** 2 * rng.standard_normal(true.shape, np.float32)
        )
        is_edge = maximum_filter(np.where(true > 0, true, np.inf), 3) - true > _EDGE_JUMP
        sensed[window] = noisy * ~(drops_edges & is_edge & (rng.random(true.shape) < _EDGE_DROPOUT))
    return sensed


Point = tuple[float, float, float]


@compiled
def _cast_rays(
    camera: Camera,
    ends: np.ndarray,
    radii: np.ndarray,
    boxes: np.ndarray,
    depth: np.ndarray,
    owners: np.ndarray,
) -> None:
    for capsule, radius in enumerate(radii):
        start = _point(ends[capsule, 0])
        end = _point(ends[capsule, 1])
        for row in range(boxes[capsule, 0, 1], boxes[capsule, 1, 1]):
            for column in range(boxes[capsule, 0, 0], boxes[capsule, 1, 0]):
                ray = (
                    (column - camera.width / 2) / camera.focal_x,
                    (camera.height / 2 - row) / camera.focal_y,
                    1.0,
                )
                hit = min(
                    _hit_ball(ray, start, radius),
                    _hit_ball(ray, end, radius),
                    _hit_tube(ray, start, end, radius),
                )
                if hit < (depth[row, column] if owners[row, column] >= 0 else math.inf):
                    depth[row, column] = hit
                    owners[row, column] = capsule


@inlined
def _hit_ball(ray: Point, centre: Point, radius: float) -> float:
    return _first_root(_dot(ray, ray), _dot(ray, centre), _dot(centre, centre) - radius**2)


@inlined
def _hit_tube(ray: Point, start: Point, end: Point, radius: float) -> float:
    """Seen along its axis, a tube is a ball."""
    axis = _minus(end, start, 1.0)
    length = _dot(axis, axis)
    ray_along = _dot(ray, axis) / length
    start_along = _dot(start, axis) / length
    hit = _hit_ball(_minus(ray, axis, ray_along), _minus(start, axis, start_along), radius)
    return hit if 0 <= hit * ray_along - start_along <= 1 else math.inf


@inlined
def _first_root(a: float, b: float, c: float) -> float:
    """Of a·t² − 2b·t + c."""
    return (b - math.sqrt(b * b - a * c)) / a if b * b > a * c else math.inf


@inlined
def _point(row: np.ndarray) -> Point:
    return row[0], row[1], row[2]


@inlined
def _dot(a: Point, b: Point) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _minus(a: Point, b: Point, times: float) -> Point:
    return a[0] - times * b[0], a[1] - times * b[1], a[2] - times * b[2]
