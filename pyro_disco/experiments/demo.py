"""Complete the lower halves of handwritten digits with a DISCO Net, a Decision Tree Field and a
forest.
"""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import MCMC, SVI, Predictive
from pyro.optim import ClippedAdam
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor

from pyro_disco import (
    CategoryTests,
    DecisionTreeField,
    DiscoNet,
    EnergyScoreELBO,
    FactorGraph,
    Gibbs,
    SimulatedAnnealing,
    decide,
    diagnose,
    energy_score,
    to_arviz,
)
from pyro_disco.experiments.demo_figure import Completions, draw_figure
from pyro_disco.experiments.digits import HALF, Digits, enlarge, load_split
from pyro_disco.runtime.progress import progress_bar

NUM_DRAWS = 200
NUM_CHAINS = 4
WARMUP_STEPS = 50
_DIGITS_PER_RUN = 33  # stock MCMC keeps three int64 copies of its draws


class Scores(NamedTuple):
    accuracy: float
    brier: float
    energy: float


def run_demo(output: Path, seed: int, quick: bool) -> dict[str, Scores]:
    warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing")
    pyro.set_rng_seed(seed)
    train, test = load_split()
    if quick:
        train = train[: len(train) // 10]
        test = test[: len(test) // 10]
    print(f"Completing {len(test)} digits after training on {len(train)}.")
    forest = complete_with_forest(train, test, seed)
    net = complete_with_net(train, test, num_steps=100 if quick else 1000)
    dtf = DecisionTreeField(features=CategoryTests())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The 90% intervals of areas")  # the demo measures none
        dtf.fit(train.occluded(), train.ink, given=train.occluded(-1))

    field = complete_with_field(dtf, test)
    chains = to_arviz(
        run_chains(Gibbs(field_model), graph_of(dtf, test[:1]), 4000, NUM_CHAINS, warmup_steps=1000)
    )
    verdict = diagnose(chains)
    print(f"\n{NUM_CHAINS} Gibbs chains on the first digit:\n{verdict}\n")

    methods = {"Random forest": forest, "DISCO Net": net, "Decision Tree Field": field}
    scores = {name: score(completions, test.ink) for name, completions in methods.items()}
    print_table(scores)
    draw_figure(test, methods, chains).savefig(output, dpi=110)
    print(f"\nSaved {output}")
    return scores


def complete_with_forest(train: Digits, test: Digits, seed: int) -> Completions:
    """A forest from all the visible pixels to each hidden one.

    It can only draw them independently.
    """
    forest = RandomForestClassifier(
        200, min_samples_leaf=2, n_jobs=torch.get_num_threads(), random_state=seed
    )
    forest.fit(train.ink[:, :HALF].flatten(1), train.ink[:, HALF:].flatten(1))
    by_pixel = zip(
        forest.predict_proba(test.ink[:, :HALF].flatten(1)), forest.classes_, strict=True
    )
    marginals = test.ink.float()
    marginals[:, HALF:] = torch.stack(
        [torch.tensor(p @ classes) for p, classes in by_pixel], 1
    ).unflatten(1, (HALF, -1))
    samples = torch.stack([marginals.bernoulli().bool() for _ in range(NUM_DRAWS)])
    return Completions(samples, marginals, marginals > 0.5)


def complete_with_net(train: Digits, test: Digits, num_steps: int) -> Completions:
    """The net works on the 8×8 grey levels.

    Its draws are then enlarged and thresholded like the truth.
    """
    net = DiscoNet(input_dim=32, output_shape=(4, 8), encoder=torch.nn.Dropout(0.1))

    def model(x: Tensor, y: Tensor | None = None, batch_size: int | None = None) -> Tensor:
        pyro.module("net", net)
        with pyro.plate("digits", len(x), subsample_size=batch_size) as rows:
            return pyro.sample("y", net(4 * x[rows] - 1), obs=None if y is None else y[rows])

    def completed(lower: Tensor) -> Tensor:
        return enlarge(torch.cat([test.grey[:, :4], lower], 1)).bool()

    with pyro.get_param_store().scope():
        optimizer = ClippedAdam({"lr": 1e-2, "lrd": 0.03 ** (1 / num_steps)})
        svi = SVI(model, lambda *arguments: None, optimizer, EnergyScoreELBO())
        for _ in progress_bar(range(num_steps), "Training the DISCO Net", leave=False):
            svi.step(train.upper, train.lower, 128)
        net.eval()
        draws = Predictive(model, num_samples=NUM_DRAWS)(test.upper)["y"]
    samples = torch.stack([completed(draw) for draw in draws])
    return Completions(samples, samples.float().mean(0), completed(decide(draws, event_dim=2)))


def graph_of(dtf: DecisionTreeField, digits: Digits) -> FactorGraph:
    with torch.no_grad():
        return dtf(digits.occluded(), given=digits.occluded(-1))


def field_model(graph: FactorGraph) -> None:
    with pyro.plate("digits", graph.batch_shape[0]):
        pyro.sample("y", graph)


def complete_with_field(dtf: DecisionTreeField, test: Digits) -> Completions:
    """Successive sweeps are alike, so many short chains beat a few long ones for marginals."""
    draws = []
    minima = []
    for first in progress_bar(
        range(0, len(test), _DIGITS_PER_RUN), "Sampling and annealing the field", leave=False
    ):
        graph = graph_of(dtf, test[first : first + _DIGITS_PER_RUN])
        gibbs = run_chains(Gibbs(field_model), graph, num_samples=10, num_chains=NUM_DRAWS // 10)
        annealing = run_chains(
            SimulatedAnnealing(field_model), graph, num_samples=1, warmup_steps=200
        )
        draws.append(gibbs.get_samples()["y"].bool())
        minima.append(annealing.get_samples()["y"][0].bool())
    samples = torch.cat(draws, 1)
    return Completions(samples, samples.float().mean(0), torch.cat(minima))


def run_chains(
    kernel: Any,
    graph: FactorGraph,
    num_samples: int,
    num_chains: int = 1,
    warmup_steps: int = WARMUP_STEPS,
) -> MCMC:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "num_chains=")  # running them in turn is fine
        mcmc = MCMC(kernel, num_samples, warmup_steps, num_chains=num_chains, disable_progbar=True)
    mcmc.run(graph)
    return mcmc


def score(completions: Completions, ink: Tensor) -> Scores:
    truth = ink[:, HALF:].float()
    marginals = completions.marginals[:, HALF:]
    samples = completions.samples[:, :, HALF:]
    energies = [
        energy_score(samples[:, digit], truth[digit], event_dim=2) for digit in range(len(truth))
    ]
    accuracy = ((marginals > 0.5) == truth).float().mean()
    return Scores(
        float(accuracy),
        float((marginals - truth).square().mean()),
        float(torch.stack(energies).mean()),
    )


def print_table(scores: dict[str, Scores]) -> None:
    print(f"{'On the hidden pixels':<22}{'Accuracy ↑':>12}{'Brier ↓':>10}{'Energy score ↓':>17}")
    for name, (accuracy, brier, energy) in scores.items():
        print(f"{name:<22}{accuracy:>12.1%}{brier:>10.4f}{energy:>17.3f}")
