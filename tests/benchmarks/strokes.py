"""Strokes on one image, beside a random forest on the filters that interactive tools offer."""

import sys
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
from scipy.ndimage import binary_dilation, label
from skimage.feature import multiscale_basic_features, structure_tensor
from skimage.feature import structure_tensor_eigenvalues as eigenvalues
from sklearn.ensemble import RandomForestClassifier

from pyro_disco import DecisionTreeField, DiscoField
from tests.benchmarks.image_tasks import load_task

NAMES = ["membranes", "camvid", "nuclei", "cwfid"]
SHARES = (0.005, 0.015, 0.03)
# A stroke's length, how much it turns in a step, and how often it is thickened.
SHAPES = {"lines": (30, 0.0, 0), "scribbles": (40, 0.4, 1), "dabs": (1, 0.0, 2)}


def one_stroke(region, shape, rng):
    length, turning, thickenings = SHAPES[shape]
    angles = rng.uniform(0, 2 * np.pi) + np.cumsum(turning * rng.normal(size=length))
    steps = np.cumsum(np.column_stack([np.sin(angles), np.cos(angles)]), 0)
    start = rng.choice(np.argwhere(region))
    path = np.rint(start + steps - steps[0]).astype(int).clip(0, np.array(region.shape) - 1)
    stroke = np.zeros_like(region)
    stroke[*path.T] = True
    if thickenings:
        stroke = binary_dilation(stroke, iterations=thickenings)
    pieces, _ = label(stroke & region, np.ones((3, 3)))
    return pieces == pieces[*start]


def paint(truth, shape, share, rng):
    """The classes take turns, until that share of the image is painted."""
    classes = [kind for kind in np.unique(truth) if kind >= 0 and (truth == kind).mean() > 0.005]
    is_painted = np.zeros(truth.shape, bool)
    while is_painted.mean() < share:
        for kind in classes:
            is_painted |= one_stroke(truth == kind, shape, rng)
    return np.where(is_painted, truth, -1)


def cases(name, part, seed):
    images, labels, _ = getattr(load_task(name, 0), part)
    rng = np.random.default_rng(seed)
    usable = [
        n
        for n, mask in enumerate(labels)
        if (np.bincount(mask[mask >= 0]) > mask.size / 100).sum() > 1
    ]
    for shape, share in product(SHAPES, SHARES):
        number = rng.choice(usable)
        truth = labels[number].astype(int)
        yield images[number], paint(truth, shape, share, rng), truth


def by_forest(image, strokes):
    """Gaussian, gradient, Hessian and structure-tensor features, at five or six scales."""
    image = np.atleast_3d(image).astype(np.float32)
    features = [
        multiscale_basic_features(image, sigma_min=0.5, sigma_max=16, channel_axis=-1, workers=1)
    ]
    for channel, sigma in product(np.moveaxis(image, -1, 0), (1, 2, 4)):
        tensor = structure_tensor(channel, sigma, mode="nearest", order="rc")
        features.append(np.moveaxis(eigenvalues(tensor), 0, -1))
    features = np.concatenate(features, -1)
    forest = RandomForestClassifier(100, random_state=0).fit(
        features[strokes >= 0], strokes[strokes >= 0]
    )
    return forest.predict_proba(features.reshape(strokes.size, -1)).reshape(*strokes.shape, -1)


def by_estimator(estimator):
    def probabilities(image, strokes):
        model = estimator(random_state=0, progress=False, classes=np.unique(strokes)[1:])
        return model.fit(image, strokes).predict_proba(image)

    return probabilities


def scores(probabilities, strokes, truth):
    """Accuracy in % and Brier score, on the pixels that were not painted."""
    is_scored = (strokes < 0) & (truth >= 0)
    chances = probabilities[is_scored]
    is_true = truth[is_scored, None] == np.unique(strokes)[1:]
    accuracy = is_true[np.arange(len(chances)), chances.argmax(1)].mean()
    brier = (chances**2).sum(1) - 2 * (chances * is_true).sum(1) + 1
    return 100 * accuracy, brier.mean()


def main(names):
    methods = {
        "random forest": by_forest,
        "DecisionTreeField": by_estimator(DecisionTreeField),
        "encoder=None": by_estimator(partial(DiscoField, encoder=None)),
        "DiscoField": by_estimator(DiscoField),
    }
    for name, (title, method) in product(names, methods.items()):
        test_cases = [case for seed in (0, 1) for case in cases(name, "test", seed)]
        method(*test_cases[0][:2])  # so that compiling is not timed
        rows = []
        for image, strokes, truth in test_cases:
            times = [time.process_time()]
            for _ in range(2 if title == "DiscoField" else 1):  # it keeps the features
                probabilities = method(image, strokes)
                times.append(time.process_time())
            rows.append((*scores(probabilities, strokes, truth), *np.diff(times)))
        accuracy, brier, *seconds = np.mean(rows, 0)
        rounds = ", then ".join(f"{one:.2f} s" for one in seconds)
        print(f"{name:<10}{title:<18}{accuracy:.2f}% right, Brier {brier:.4f}, {rounds}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:] or NAMES)
