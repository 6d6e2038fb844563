"""Stand-in data: depth images of capsule bodies, whose 31 parts are labelled."""

import numpy as np
from scipy.spatial.transform import Rotation

from pyro_disco.experiments.capsules import Camera, render, sense
from pyro_disco.experiments.images.labelled import Labelled

CAMERA = Camera(150, 150, 235.0, 235.0)
_ARM = ("shoulder", "upper arm", "elbow", "lower arm", "wrist", "hand")
_LEG = ("upper leg", "knee", "lower leg", "ankle", "foot")
_HALF = ("upper head", "lower head", "upper torso", "lower torso", *_ARM, *_LEG)
PARTS = ["neck", *(f"{side} {part}" for side in ("right", "left") for part in _HALF)]
_UP = np.array([0.0, 1, 0])
_FORWARDS = np.array([0.0, 0, -1])

Capsule = tuple[np.ndarray, np.ndarray, float]


def render_bodies(count: int, rng: np.random.Generator) -> Labelled:
    """The background has depth 0 and label −1."""
    pictures = [render(CAMERA, *random_body(rng)) for _ in range(count)]
    return Labelled(
        [sense(depth, rng, drops_edges=False) for depth, _ in pictures],
        [parts for _, parts in pictures],
    )


def random_body(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The ends and radii of a capsule for each of PARTS, in the camera's frame."""
    spine = Rotation.from_euler("xyz", rng.normal([-0.1, 0, 0], [0.25, 0.25, 0.15]))
    head = spine * Rotation.from_euler("xyz", rng.normal(0, [0.2, 0.4, 0.15]))
    neck = spine.apply(520 * _UP)
    capsules = [(spine.apply(470 * _UP), neck + head.apply(40 * _UP), 50.0)]
    for side in (-1, 1):
        capsules += _half_trunk(side, spine, head, neck) + _arm(side, spine, rng) + _leg(side, rng)
    ends = np.array([capsule[:2] for capsule in capsules])
    radii = np.array([capsule[2] for capsule in capsules])
    size = rng.uniform(0.72, 1.1)
    girth = rng.uniform(0.85, 1.25)
    turn = Rotation.from_euler("yxz", rng.normal(0, [0.7, 0.12, 0.1]))
    place = rng.normal([0, 100, 0], [100, 50, 0]) - rng.uniform(2600, 3200) * _FORWARDS
    return size * turn.apply(ends.reshape(-1, 3)).reshape(ends.shape) + place, size * girth * radii


def _half_trunk(side: int, spine: Rotation, head: Rotation, neck: np.ndarray) -> list[Capsule]:
    def upright(
        turn: Rotation, start: np.ndarray, across: float, low: float, high: float, radius: float
    ) -> Capsule:
        first, second = start + turn.apply([[side * across, low, 0], [side * across, high, 0]])
        return first, second, radius

    return [
        upright(head, neck, 12, 150, 170, 75),
        upright(head, neck, 12, 90, 120, 68),
        upright(spine, np.zeros(3), 65, 260, 390, 100),
        upright(spine, np.zeros(3), 60, 30, 200, 97),
    ]


def _arm(side: int, spine: Rotation, rng: np.random.Generator) -> list[Capsule]:
    """Twisted about itself, swung forwards, then raised sideways."""
    angles = [side * rng.uniform(-1.2, 1.2), rng.uniform(-0.4, 1.6), side * 2.6 * rng.beta(1, 2.2)]
    upper = spine * Rotation.from_euler("yxz", angles)
    lower = upper * Rotation.from_euler("x", 2.3 * rng.beta(1.2, 2))
    shoulder = spine.apply([side * 190, 430, 0])
    elbow = shoulder - upper.apply(290 * _UP)
    wrist = elbow - lower.apply(260 * _UP)
    hand = wrist - lower.apply(65 * _UP), wrist - lower.apply(140 * _UP), 36.0
    return [
        (spine.apply([side * 140, 440, 0]), shoulder, 62.0),
        *_limb(shoulder, elbow, wrist, 48, 38),
        hand,
    ]


def _leg(side: int, rng: np.random.Generator) -> list[Capsule]:
    upper = Rotation.from_euler(
        "xz", [1.9 * rng.beta(1.3, 3) - 0.35, side * 0.7 * rng.beta(1.2, 3)]
    )
    lower = upper * Rotation.from_euler("x", -1.9 * rng.beta(1, 2.8))
    hip = np.array([side * 90.0, -40, 0])
    knee = hip - upper.apply(420 * _UP)
    ankle = knee - lower.apply(410 * _UP)
    heel = ankle - lower.apply(55 * _UP)
    return [*_limb(hip, knee, ankle, 75, 52), (heel, heel + lower.apply(150 * _FORWARDS), 38.0)]


def _limb(
    top: np.ndarray, middle: np.ndarray, end: np.ndarray, thick: float, thin: float
) -> list[Capsule]:
    """The upper part, the middle joint, the lower part and the last joint."""
    above = top - middle
    below = end - middle
    return [
        (top - 0.15 * above, middle + 0.3 * above, thick),
        (middle + 0.08 * above, middle + 0.08 * below, (thick + thin) / 2),
        (middle + 0.25 * below, end - 0.25 * below, thin),
        (end - 0.1 * below, end, 0.85 * thin),
    ]
