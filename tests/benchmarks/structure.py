"""Whether ``sample`` keeps hard structure as well as the field's own graph does."""

import numpy as np
import pyro
from scipy.ndimage import label

from pyro_disco import DecisionTreeField
from tests.benchmarks.image_tasks import load_task

NUM_DRAWS = 10
STEPS = {1: (-1, 0), 2: (1, 0), 3: (0, 1), 4: (0, -1)}  # by colour


def obeys_the_rules(image, draw):
    """Each number occurs once, and each cell's colour points to the next."""
    if np.bincount(draw.ravel(), minlength=11)[1:].tolist() != [1] * 10:
        return False
    cells = [tuple(np.argwhere(draw == number)[0]) for number in range(1, 11)]
    steps = [tuple(step) for step in np.diff(cells, axis=0)]
    return steps == [STEPS.get(image[cell]) for cell in cells[:-1]]


def pieces_of_ink(image, draw):
    return label(draw == 1, np.ones((3, 3)))[1]


def compare(name, measure, step):
    pyro.set_rng_seed(0)
    task = load_task(name, 0)
    dtf = DecisionTreeField(**task.options, progress=False)
    dtf.fit(*(part and part[::step] for part in task.train))
    images, labels, given = task.test
    pairs = zip(images, given or [None] * len(images), strict=True)
    draws = {
        "sample": dtf.sample(images, NUM_DRAWS, given),
        "dtf(image).sample": [dtf.decode(dtf(*pair).sample((NUM_DRAWS,))) for pair in pairs],
        "truth": [[mask] for mask in labels],
    }
    for source, by_image in draws.items():
        values = [
            measure(x, draw) for x, masks in zip(images, by_image, strict=True) for draw in masks
        ]
        print(f"{name}, {measure.__name__}, {source}: {np.mean(values):.3f}", flush=True)
    print(f"{name}, window cover: {dtf.evaluate(images, labels, given).coverage}")


if __name__ == "__main__":
    compare("snakes", obeys_the_rules, 1)
    compare("kanji-large", pieces_of_ink, 5)  # one occlusion of each character
