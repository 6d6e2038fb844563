"""Small tasks with known answers."""

import numpy as np

from pyro_disco import DecisionTreeField, FactorType, IntensityTests

UNARY = [(0, 0)]
ACROSS = [(0, 0), (0, 1)]
DOWN = [(0, 0), (1, 0)]
# Each block fills one of the report's windows, whose area is then all or nothing.
BLOCKS_FILL_WINDOWS = "The 90% intervals of areas"


def blocks(count, num_labels=2, channels=3, noise=50, side=16, seed=0):
    """uint8 images whose brightness follows 4×4 blocks of labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(num_labels, size=(count, side // 4, side // 4)).repeat(4, 1).repeat(4, 2)
    means = np.linspace(70, 185, num_labels)[labels]
    images = (
        rng.normal(means[..., None], noise, (*labels.shape, channels)).clip(0, 255).astype(np.uint8)
    )
    return (images[..., 0] if channels == 1 else images), labels


def quick_field(features=None, **options):
    """The paper's convex fit of a small model, which takes a fraction of a second."""
    factor_types = [FactorType(UNARY, 2, 4), FactorType(ACROSS, 1, 2), FactorType(DOWN, 1, 2)]
    options = {"objective": "pseudolikelihood", "random_state": 0, "progress": False} | options
    # The trials that settle these two would take most of the time.
    options.setdefault("normalize", False)
    features = features or IntensityTests(max_offset=2, num_tests=20, position=False)
    return DecisionTreeField(factor_types, features, **options)


def discs(depths, side=48, seed=0):
    """Depth images of a disc that shrinks with distance.

    Its upper half has label 1 and its lower half label 2.
    """
    rng = np.random.default_rng(seed)
    images = []
    labels = []
    for depth in depths:
        rows, columns = np.indices((side, side)) - side / 2 + rng.uniform(-3, 3, (2, 1, 1))
        inside = np.hypot(rows, columns) < 20_000 / depth
        images.append(np.where(inside, depth, 0).astype(np.uint16))
        labels.append(np.where(inside, 1 + (rows > 0), 0))
    return np.stack(images), np.stack(labels)


def cubes(count, seed=0):
    """Noisy volumes of 8×12×16, whose labels are 4×4×4 blocks."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=(count, 2, 3, 4)).repeat(4, 1).repeat(4, 2).repeat(4, 3)
    return rng.normal(labels, 0.8), labels


def volume_field(features=None, scale=0.03, **options):
    pairs = [
        FactorType([(0, 0, 0), step], 1, 2, scale) for step in [(0, 0, 1), (0, 1, 0), (1, 0, 0)]
    ]
    options = {
        "objective": "pseudolikelihood",
        "random_state": 0,
        "progress": False,
        "spatial_dims": 3,
    } | options
    features = features or IntensityTests(max_offset=2, num_tests=20)
    return DecisionTreeField([FactorType([(0, 0, 0)], 2, 4), *pairs], features, **options)
