"""cellpose 3, trained from scratch for half an hour of one core, on the crowded nuclei.

It asks for an older NumPy than the other peers do, so `make bench` leaves it out.
"""

import tempfile
import time

import numpy as np
import torch
from cellpose import models, train

from tests.benchmarks.data import data_folder
from tests.benchmarks.object_scores import count_objects, object_f1

SECONDS = 1800
DIAMETER = 30  # its default, so that nothing is rescaled
OPTIONS = {"channels": [0, 0], "min_train_masks": 1, "SGD": False, "learning_rate": 0.005}


def trained(images, masks, num_epochs):
    """And the CPU time at which each batch began."""
    torch.manual_seed(0)
    model = models.CellposeModel(pretrained_model=False, model_type=None, diam_mean=DIAMETER)
    times = []
    hook = model.net.register_forward_pre_hook(lambda *_: times.append(time.process_time()))
    with tempfile.TemporaryDirectory() as folder:
        options = {"n_epochs": num_epochs, "save_path": folder, "bsize": 128, "rescale": False}
        train.train_seg(model.net, list(images), list(masks), **OPTIONS, **options)
    hook.remove()
    return model, times


if __name__ == "__main__":
    torch.set_num_threads(1)
    data = np.load(data_folder("images") / "crowded.npz")
    pairs = data["x_train"], data["instances_train"].astype(np.int32)
    times = trained(*pairs, 2)[1]
    num_epochs = round(SECONDS / (times[-1] - times[len(times) // 2 - 1]))
    model, times = trained(*pairs, num_epochs)
    seconds = times[-1] - times[0]
    truths = data["instances_test"]
    masks = model.eval(list(data["x_test"]), channels=[0, 0], diameter=DIAMETER, min_size=5)[0]
    error = count_objects(masks).sum() / count_objects(truths).sum() - 1
    print(f"cellpose: {num_epochs} epochs in {seconds:.0f} s, F1 {object_f1(masks, truths):.3f},")
    print(f"error of the total {error:.3f}")
