"""Two ranks against one, each on one thread, and the bytes that cross the loopback interface."""

import sys
import time

import numpy as np
import pyro
import torch
from pyro.nn import PyroModule
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from pyro_disco import DecisionTreeField, DiscoNet, EnergyScoreELBO
from tests.benchmarks.data import data_folder
from tests.benchmarks.image_tasks import load_task
from tests.distributed.launch import torchrun


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.net = DiscoNet(64, 8, hidden_dims=(256, 256))

    def forward(self, x, y):
        with pyro.plate("data", len(x)):
            pyro.sample("y", self.net(x), obs=y)


def loopback_megabytes():
    with open("/proc/net/dev") as counters:
        return next(int(line.split()[1]) for line in counters if line.split()[0] == "lo:") / 1e6


def step_net(rank, size, num_steps=50):
    x, y = (torch.randn(2048 // size, width) for width in (64, 8))
    loss = DistributedDataParallel(
        EnergyScoreELBO(max_plate_nesting=1)(Regression(), lambda x, y: None)
    )
    optimizer = torch.optim.Adam(loss.parameters())
    for step in range(-3, num_steps):
        if step == 0:
            start = time.perf_counter()
            sent = loopback_megabytes()
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()
    count = sum(weights.numel() for weights in loss.parameters())
    sent = (loopback_megabytes() - sent) / num_steps / size
    milliseconds = 1000 * (time.perf_counter() - start) / num_steps
    return f"a net of {count:,} weights: {milliseconds:.0f} ms and {sent:.2f} MB a step and rank"


def fit_field(rank, size):
    task = load_task("membranes", 0)
    images, labels = (np.array_split(part, size)[rank] for part in task.train[:2])
    DecisionTreeField(progress=False).fit(
        np.random.default_rng(0).random((8, 8)), np.eye(8), distributed=False
    )  # compiles
    start = time.perf_counter()
    sent = loopback_megabytes()
    dtf = DecisionTreeField(random_state=0, progress=False).fit(images, labels, distributed=True)
    seconds = time.perf_counter() - start
    sent = (loopback_megabytes() - sent) / size
    count = sum(weights.numel() for weights in dtf.parameters())
    accuracy = np.mean(np.equal(dtf.predict(task.test.images), task.test.labels))
    cost = f"{seconds:.0f} s and {sent:.0f} MB a rank in all"
    return f"a field of {count:,} weights: {cost}; {accuracy:.1%} right"


if __name__ == "__main__":
    data_folder("images")
    if sys.argv[1:] == ["rank"]:
        distributed.init_process_group("gloo")
        rank = distributed.get_rank()
        size = distributed.get_world_size()
        results = [job(rank, size) for job in (step_net, fit_field)]
        for result in results * (rank == 0):
            print(f"{size} rank{'s' * (size > 1)}, {result}", flush=True)
        distributed.destroy_process_group()
    else:
        for size in (1, 2):
            torchrun(size, __spec__.name, "rank")
