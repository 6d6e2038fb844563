"""How often `usable` is right, on families of runs that played no part in setting its limits."""

import sys

import arviz
import numpy as np
from scipy.signal import lfilter
from scipy.stats import gamma, norm, poisson

from pyro_disco import diagnose

NUM_RUNS = 100
SHAPE = (4, 1000)
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # the eight schools (Rubin 1981)
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def metropolis(rng, log_density, starts, step, thinning=1):
    """A random walk of each chain. The first fifth is a warm-up, and is dropped."""
    position = np.array(starts, float)
    current = log_density(position)
    draws = []
    for _ in range(SHAPE[1] * thinning * 5 // 4):
        proposal = position + step * rng.normal(size=position.shape)
        proposed = log_density(proposal)
        is_taken = np.log(rng.random(len(position))) < proposed - current
        position = np.where(is_taken[:, None], proposal, position)
        current = np.where(is_taken, proposed, current)
        draws.append(position)
    return np.stack(draws[::thinning][-SHAPE[1] :], 1)


def centred_schools(rng):
    """By Gibbs steps, with a flat prior on tau. They stick where it is small."""
    tau = rng.uniform(1, 10, 4)
    mu = rng.normal(size=4)
    draws = []
    for _ in range(SHAPE[1]):
        precision = 1 / ERRORS**2 + 1 / tau[:, None] ** 2
        mean = (EFFECTS / ERRORS**2 + (mu / tau**2)[:, None]) / precision
        theta = mean + rng.normal(size=(4, 8)) / precision**0.5
        mu = rng.normal(theta.mean(1), tau / 8**0.5)
        tau = np.sqrt(np.square(theta - mu[:, None]).sum(1) / rng.chisquare(7, 4))
        draws.append((mu, tau, theta))
    columns = zip(*draws, strict=True)
    return {
        name: np.stack(column, 1)
        for name, column in zip(("mu", "tau", "theta"), columns, strict=True)
    }


def correlated(rng, correlation, size):
    noise = rng.normal(size=(4, 300 + SHAPE[1], size))
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis=1)[:, 300:]


def in_one_chain(values, change):
    values[0, :, -1] = change(values[0, :, -1])
    return {"x": values}


def banana(points):
    return -(points[:, 0] ** 2) / 8 - 4 * (points[:, 1] - points[:, 0] ** 2) ** 2


def stuck_for_a_while(rng):
    values = correlated(rng, 0.3, 5)
    start = rng.integers(800)
    values[rng.integers(4), start : start + 200, 2] = 2.5
    return {"x": values}


def two_wells(points):
    return -10 * (points[:, 0] ** 2 - 1) ** 2


BAD = {
    "centred eight schools, by Gibbs": centred_schools,
    "a banana, by a random walk": lambda rng: {
        "x": metropolis(rng, banana, rng.normal(size=(4, 2)), 0.5)
    },
    "two wells, seldom crossed": lambda rng: {
        "x": metropolis(rng, two_wells, [[-1], [1], [-1], [1]], 0.4)
    },
    "one chain is half as wide, in 1 of 50": lambda rng: in_one_chain(
        correlated(rng, 0.3, 50), lambda draws: draws / 2
    ),
    "one chain is off by 0.6 sd, in 1 of 50": lambda rng: in_one_chain(
        correlated(rng, 0.3, 50), lambda draws: draws + 0.6
    ),
    "one chain sticks in a tail for a while": stuck_for_a_while,
    "counts, with one chain off by 1 sd": lambda rng: in_one_chain(
        rng.poisson(400, (*SHAPE, 3)), lambda draws: draws + 20
    ),
}
GOOD = {
    "a normal, by a thinned random walk": lambda rng: {
        "x": metropolis(rng, lambda x: -np.square(x).sum(1) / 2, np.zeros((4, 3)), 1.4, 5)
    },
    "50 skewed series": lambda rng: {"x": gamma.ppf(norm.cdf(correlated(rng, 0.5, 50)), 0.5)},
    "50 series that alternate": lambda rng: {"x": correlated(rng, -0.4, 50)},
    "one series with 700 effective draws": lambda rng: {"x": correlated(rng, 0.7, 1)},
    "a funnel, drawn exactly": lambda rng: {
        "v": (v := 3 * rng.normal(size=SHAPE)),
        "x": np.exp(v / 2)[..., None] * rng.normal(size=(*SHAPE, 9)),
    },
    "correlated counts": lambda rng: {
        "n": poisson.ppf(norm.cdf(correlated(rng, 0.5, 3)), 40).astype(int)
    },
}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for name in ("centered_eight", "non_centered_eight"):
        print(f"ArviZ's {name}:\n{diagnose(arviz.load_arviz_data(name))}")
    for kind, cases in (("bad", BAD), ("good", GOOD)):
        for name, make in cases.items():
            verdicts = [diagnose(make(np.random.default_rng(seed))) for seed in range(NUM_RUNS)]
            unusable = sum(not verdict.usable for verdict in verdicts)
            unconverged = sum(not verdict.converged for verdict in verdicts)
            print(f"{kind}: {name:<44}{unusable:4} not usable, {unconverged:4} not converged")
