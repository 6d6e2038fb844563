"""Runs Pyro's MCMC with a process for each chain, and prints what came of it as JSON.

The tests run it as a script, and as a notebook would: in a `__main__` that has no file.
"""

import json
import sys
import warnings

import pyro
import pyro.distributions as dist
import torch

from pyro_disco import FactorGraph, Gibbs, Implicit, SimulatedAnnealing, scored


def grid(shape, coupling):
    table = -coupling * torch.eye(shape[-1])
    logits = 0 * torch.zeros(shape, requires_grad=True)  # as from a network
    return FactorGraph.grid(logits=logits, pair_energies={(0, 1): table, (1, 0): table})


def run(kernel, *arguments, num_chains=2, **options):
    mcmc = pyro.infer.MCMC(
        kernel,
        3,
        10,
        num_chains=num_chains,
        mp_context=sys.argv[1],
        disable_progbar=True,
        **options,
    )
    mcmc.run(*arguments)
    assert num_chains == 1 or type(mcmc.sampler).__name__ == "_MultiSampler"
    return mcmc.get_samples(group_by_chain=True)


def model(large, frozen):
    pyro.sample("phases", grid((400, 2, 2, 2), 16.0))
    pyro.sample("large", large)
    pyro.sample("frozen", frozen)
    pyro.sample("x", dist.Normal(pyro.param("trained", torch.tensor(0.0)), 0.01))


def main():
    if sys.argv[1] == "forkserver":  # so that the workers share one import
        torch.multiprocessing.set_forkserver_preload(["pyro_disco.mcmc.kernels.gibbs"])
    torch.multiprocessing.cpu_count = lambda: 8
    torch.set_num_threads(2)
    pyro.set_rng_seed(0)
    pyro.param("trained", torch.tensor(5.0))
    large, frozen = grid((256, 256, 3), 0.1), grid((4, 4, 2), 30.0)
    run(Gibbs(lambda: pyro.sample("y", large)), num_chains=1)  # torch's threads now exist

    starts = torch.tensor([0, 1]).reshape(2, 1, 1).expand(2, 4, 4)
    options = {"nuts_options": {"max_tree_depth": 1}, "cluster_moves": False}
    kernel = Gibbs(lambda graph: model(large, graph), 1.0, **options)
    draws = run(kernel, frozen, initial_params={"frozen": starts})
    results = {"starts": draws["frozen"][:, -1, 0, 0].tolist(), "x": draws["x"].mean().item()}
    phases = draws["phases"][:, -1, :, 0, 0]
    results["agreement"] = (phases[0] == phases[1]).float().mean().item()

    def simulator():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 2000):
            pyro.sample(
                "y", Implicit(lambda z: loc + z, dist.Normal(0.0, 1.0)), obs=torch.ones(2000)
            )

    results["scored"] = list(run(pyro.infer.NUTS(scored(simulator), max_tree_depth=1))["loc"].shape)

    if sys.argv[1] == "fork":  # where a run costs no imports
        kernel = SimulatedAnnealing(lambda: pyro.sample("y", frozen), 0.1)
        kernel.initial_params = {"y": starts[1].clone()}
        for name, rows in (("first", [0, 1, 0, 1]), ("second", [1, 0, 0])):
            draws = run(kernel, num_chains=len(rows), initial_params={"y": starts[rows]})
            results[name] = draws["y"][:, -1, 0, 0].tolist()
        results["left_over"] = kernel.initial_params

        def mixed():
            pyro.sample("y", frozen)
            pyro.sample("x", dist.Normal(0.0, 1.0))

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "SimulatedAnnealing")
            draws = run(SimulatedAnnealing(mixed))
        results["types"] = [str(draws[name].dtype) for name in "yx"]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
