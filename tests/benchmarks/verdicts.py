"""How often diagnose and find_modes are right, on runs whose truth is known by construction."""

import sys

import arviz
import numpy as np
import pyro

from pyro_disco import diagnose, find_modes
from tests.benchmarks.timing import best_times, report
from tests.diagnostics.cases import BAD_RUNS, GOOD_RUNS, MIXTURES

NUM_RUNS = 100


def plain_r_hat(source):
    """ArviZ's split R-hat of each raw value, vectorised. Its rank version takes minutes a case."""
    worst = 0
    for values in (source if isinstance(source, dict) else source.draws).values():
        halves = np.concatenate(np.split(values.astype(np.float32), 2, axis=1))
        within = halves.var(1, ddof=1).mean(0)
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat = np.sqrt(1 - 1 / halves.shape[1] + halves.mean(1).var(0, ddof=1) / within)
        worst = max(worst, np.nanmax(r_hat, initial=0))
    return worst


def seeded(make):
    for seed in range(NUM_RUNS):
        pyro.set_rng_seed(seed)
        yield make(np.random.default_rng(seed))


def verdicts():
    print(f"{'Flagged, of 100 runs':<44}{'diagnose':>9}{'R-hat > 1.01':>14}{'> 1.1':>7}")
    for kind, cases in (("bad", BAD_RUNS), ("good", GOOD_RUNS)):
        for name, make in cases.items():
            ours, r_hats = np.array(
                [(not diagnose(run).converged, plain_r_hat(run)) for run in seeded(make)]
            ).T
            print(
                f"{kind}: "
                f"{name:<40}{ours.sum():7.0f}{(r_hats > 1.01).sum():14}{(r_hats > 1.1).sum():7}",
                flush=True,
            )


def modes():
    print(f"{'Modes counted right, of 100':<32}" + "".join(f"{count:>5}" for count in range(1, 5)))
    for name, make in MIXTURES.items():
        right = [
            sum(
                len(find_modes(draws).weights) == count
                for draws in seeded(lambda rng, c=count, m=make: m(rng, c))
            )
            for count in range(1, 5)
        ]
        print(f"{name:<32}" + "".join(f"{count:>5}" for count in right), flush=True)


def speed():
    for num_labels in (2, 8):
        labels = np.random.default_rng(0).integers(num_labels, size=(4, 200, 100, 100))
        small = labels[:, :, :2, :2]
        theirs_small = arviz.rhat(arviz.convert_to_dataset(small), method="split")["x"].max()
        assert np.isclose(plain_r_hat({"x": small}), theirs_small)
        ours, theirs = best_times(
            lambda x=labels: diagnose({"y": x}),
            lambda x=labels: arviz.rhat(arviz.convert_to_dataset(x)),
            repeats=1,
        )
        report(f"diagnose, 4×200×100×100, {num_labels} labels", ours, "az.rhat", theirs)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "verdicts", "modes"]:
        {"speed": speed, "verdicts": verdicts, "modes": modes}[part]()
