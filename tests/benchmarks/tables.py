"""DiscoRegressor against engression and NGBoost, on whole tables and on a few of their rows; and on
a million rows.
"""

import time

import numpy as np

from pyro_disco import DiscoRegressor, energy_score
from tests.benchmarks.data import data_folder
from tests.benchmarks.table_peers import engression_draws, ngboost_draws
from tests.benchmarks.timing import peak_growth, pin_to_one_core

NAMES = ["concrete", "energy", "power", "kin8nm", "enb", "jura", "speedflow"]
SMALL_SIZES = (100, 200, 300)  # one for each split
NUM_SAMPLES = 200


def compare(name, split, size):
    """Our score, the peers', our 90% coverage and our CPU seconds.

    Scores are on standardised targets.
    """
    table = np.load(data_folder("tables") / f"{name}.npz")
    x = table["x"]
    y = table["y"].reshape(len(table["x"]), -1)
    test = table["test_idx"][split]
    train = np.random.default_rng(split).permutation(table["train_idx"][split])[:size]
    start = time.process_time()
    regressor = DiscoRegressor(random_state=split).fit(x[train], y[train])
    seconds = time.process_time() - start
    draws = [(regressor.sample(x[test], NUM_SAMPLES) - y[train].mean(0)) / y[train].std(0)]
    x, y = ((part - part[train].mean(0)) / part[train].std(0) for part in (x, y))
    draws += [
        peer(x[train], y[train], x[test], NUM_SAMPLES, split)
        for peer in (ngboost_draws, engression_draws)
    ]
    low, high = np.quantile(draws[0], [0.05, 0.95], 0)
    scores = [float(energy_score(samples, y[test], event_dim=1).mean()) for samples in draws]
    return *scores, ((low <= y[test]) & (y[test] <= high)).mean(), seconds


def report(title, sizes):
    print(
        f"{title:<16}{'ours':>8}{'NGBoost':>9}{'engression':>12}{'ratio':>7}"
        f"{'coverage':>10}{'CPU s':>7}"
    )
    ratios = []
    coverages = []
    for name in NAMES:
        runs = np.array([compare(name, split, size) for split, size in enumerate(sizes)])
        ours, ngboost, engression, coverage, _ = runs.mean(0)
        ratios.append(ours / min(ngboost, engression))
        coverages.append(coverage)
        line = f"{ours:8.4f}{ngboost:9.4f}{engression:12.4f}{ratios[-1]:7.3f}"
        line += f"{coverage:10.3f}{runs[:, 4].max():7.1f}"
        print(f"{name:<16}{line}", flush=True)
    print(
        f"Geometric mean of the ratios {np.exp(np.log(ratios).mean()):.3f}; mean coverage "
        f"{np.mean(coverages):.3f}"
    )


def million_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_000_000, 10))
    y = np.sin(x[:, 0]) + x[:, 1] * rng.normal(size=len(x))
    start = time.process_time()
    megabytes = peak_growth(lambda: DiscoRegressor(random_state=0).fit(x, y))
    print(
        f"A million rows of 10 columns: {time.process_time() - start:.0f} CPU s, {megabytes:.0f} "
        "MB beyond the data"
    )


if __name__ == "__main__":
    pin_to_one_core()
    million_rows()
    report("All rows", [None] * 3)
    report("100 to 300 rows", SMALL_SIZES)
