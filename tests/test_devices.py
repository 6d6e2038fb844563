"""These run on a GPU where there is one, and on a pretend accelerator elsewhere."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pyro_disco
from pyro_disco import (
    DiscoNet,
    EnergyScoreELBO,
    FactorGraph,
    Gibbs,
    VectorizedMCMC,
    decide,
    dissimilarities,
    energy_score,
)
from pyro_disco.fields.chains.device import DeviceChains
from pyro_disco.fields.potentials import Potentials
from tests.accelerator import pretend_accelerator
from tests.graphs import field_model, random_graph, random_grid_arrays, run_mcmc
from tests.oracles import assert_counts_follow, assert_draws_follow, naive_grid
from tests.trees.toys import blocks, quick_field


@pytest.fixture
def device():
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        with pretend_accelerator() as pretended:
            yield pretended


@pytest.fixture
def torch_sweeps(monkeypatch):
    """Every graph gets the torch sweep, on plain CPU tensors."""
    monkeypatch.setattr(Potentials, "is_on_cpu", property(lambda self: False))
    monkeypatch.setattr(
        "pyro_disco.fields.solvers.exact.Exact.within_budget", lambda *arguments: None
    )


def grid_on(device, batch=()):
    unary, pairs = random_grid_arrays(0, (2, 3), 3, [(0, 1), (1, 0), (1, -1)])
    energies = (
        torch.tensor(unary, dtype=torch.float32).expand(*batch, 2, 3, 3).to(device).requires_grad_()
    )
    return (
        FactorGraph.grid(energies=energies, pair_energies=pairs, num_sweeps=30),
        naive_grid(unary, pairs),
        energies,
    )


@settings(max_examples=12)
@given(
    st.integers(0, 10**6),
    st.sampled_from([(), (2,), (2, 3), (3, 4)]),
    st.integers(2, 3),
    st.integers(0, 2),
)
def test_the_torch_sweep_matches_enumeration(torch_sweeps, seed, arities, num_labels, clamped):
    pyro.set_rng_seed(seed)
    graph, naive = random_graph(
        seed, 4, num_labels, arities, clamped=clamped, scale=0.5, num_sweeps=60
    )
    assert_draws_follow(graph.sample((3000,)), naive)
    assert float(graph.map("anneal", num_chains=8, num_sweeps=50).energy) == pytest.approx(
        naive.minimum()
    )


def test_the_torch_sweep_keeps_each_graphs_own_tables_clamps_and_constraints(torch_sweeps):
    tables = torch.tensor([[[0.0, 2], [1, 0]], [[0, torch.inf], [0.5, 0]]])
    index = torch.tensor([[[0, 0, 0]], [[1, 0, 0]]])
    known = torch.tensor([[[1, -1, -1]], [[-1, -1, 0]]])
    graph = FactorGraph.grid(
        energies=torch.zeros(1, 3, 2), pair_energies={(0, 1): (tables, index)}, num_sweeps=40
    )
    draws = graph.clamp(known).sample((3000,))
    for number in range(2):
        unary = np.where(
            (known[number, ..., None] >= 0) & (known[number, ..., None] != torch.arange(2)),
            np.inf,
            0,
        )
        assert_draws_follow(
            draws[:, number, 0],
            naive_grid(unary, {(0, 1): (tables.numpy(), index[number].numpy())}),
        )


def test_a_graph_is_sampled_and_annealed_on_its_device(device, monkeypatch):
    graph, naive, _ = grid_on(device, (2,))
    sweep = DeviceChains.sweep
    places = set()
    monkeypatch.setattr(
        DeviceChains,
        "sweep",
        lambda self, taus: (places.add(self._state.device), sweep(self, taus)),
    )
    marginals = graph.marginals("gibbs", num_chains=2000)
    best = graph.map("anneal", num_chains=8, num_sweeps=50)
    assert places == {marginals.device, best.labels.device} == {device}
    assert_counts_follow(
        (2000 * marginals[1].cpu()).round().numpy().ravel(), 2000, naive.marginals().ravel()
    )
    assert_allclose(best.energy.cpu(), naive.minimum(), 1e-5)


def test_what_stays_on_the_cpu_comes_back_to_the_device(device, tmp_path):
    graph, naive, energies = grid_on(device)
    labels = graph.clamp([[1, -1, -1], [-1, -1, -1]]).sample()
    results = (
        graph.log_prob(labels),
        graph.pseudolikelihood().log_prob(labels),
        graph.marginals(),
        *graph.map("trws"),
    )
    assert {
        result.device for result in (labels, *results, *graph.estimate_log_partition(num_sweeps=20))
    } == {device}
    graph.log_partition().backward()
    assert_allclose(-energies.grad.cpu().view(6, 3), naive.marginals(), atol=1e-5)
    graph.to_uai(tmp_path / "graph.uai")
    assert float(FactorGraph.from_uai(tmp_path / "graph.uai").log_partition()) == pytest.approx(
        naive.log_partition()
    )


@pytest.mark.parametrize("runner", [pyro.infer.MCMC, VectorizedMCMC])
@pytest.mark.parametrize("kernel", ["Gibbs", "SimulatedAnnealing", "ParallelTempering"])
def test_kernels_keep_to_the_device(device, kernel, runner):
    mcmc = run_mcmc(
        getattr(pyro_disco, kernel)(field_model), grid_on(device)[0], runner=runner, num_samples=10
    )
    assert mcmc.get_samples()["y"].device == device


def test_a_hidden_field_with_a_latent_keeps_to_the_device(device):
    graph = grid_on(device)[0]
    image = torch.ones(2, 3).to(device)

    def model():
        shift = pyro.sample("shift", dist.Normal(image[0, 0], 1.0))
        pyro.sample(
            "image", dist.Normal(shift + pyro.sample("y", graph), 1.0).to_event(2), obs=image
        )

    mcmc = run_mcmc(
        Gibbs(model, nuts_options={"max_tree_depth": 2}), runner=VectorizedMCMC, num_samples=4
    )
    assert {values.device for values in mcmc.get_samples().values()} == {device}
    assert "y" in pyro_disco.to_arviz(mcmc).posterior


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("name", dissimilarities.__all__)
def test_scores_and_decisions_equal_the_cpus(device, name, count):
    options = {"FrameWithin": {"distance": 3.0}, "Euclidean": {"weights": [1, 2, 3]}}.get(name, {})
    options = {"event_dim": 2, "dissimilarity": getattr(dissimilarities, name)(**options)}
    samples = torch.randn(count, 5, 4, 3)
    target = torch.randn(5, 4, 3)
    scores = energy_score(samples.to(device), target, **options)
    decisions = decide(samples.to(device), **options)
    assert scores.device == decisions.device == device
    assert_allclose(scores.cpu(), energy_score(samples, target, **options), rtol=1e-4, atol=1e-5)
    assert count == 2 or torch.equal(decisions.cpu(), decide(samples, **options))


def test_a_net_trains_on_its_device_from_masked_data_on_the_cpu(device):
    net = DiscoNet(2, 2, hidden_dims=[8]).to(device)
    x = torch.randn(30, 2)

    def model():
        with pyro.plate("data", 30):
            pyro.sample("y", net(x).mask(x[:, 0] < 1), obs=x + 3)

    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    elbo = EnergyScoreELBO()
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(energy_score(net(x).sample((8,)), x + 3, event_dim=1).mean().item())
        elbo.differentiable_loss(
            lambda: pyro.poutine.block(model, hide_types=["param"])(), lambda: None
        ).backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_fitted_models_take_and_give_tensors_on_the_device(device, tmp_path):
    images, labels = (torch.from_numpy(part) for part in blocks(3))
    dtf = quick_field().fit(images.to(device), labels.to(device))
    expected = quick_field().fit(images, labels).predict(images)
    assert dtf.to(device)(images[0]).energy(labels[0]).device == device
    pyro_disco.save(dtf, tmp_path / "field")
    assert_array_equal(
        [field.predict(images.to(device)) for field in (dtf, pyro_disco.load(tmp_path / "field"))],
        [expected] * 2,
    )
    x = torch.randn(30, 2).to(device)
    assert (
        pyro_disco.DiscoRegressor(num_steps=2).fit(x, x[:, 0]).distribution(x).sample().device
        == device
    )


def test_a_mask_on_the_cpu_hides_data_on_the_device(device):
    graph = FactorGraph(logits=torch.zeros(2, 2).to(device))
    data = torch.tensor([1.0, torch.nan]).to(device)

    def model():
        y = pyro.sample("y", graph)
        with pyro.plate("pixels", 2, device=device), pyro.poutine.mask(mask=True):
            pyro.sample(
                "x", dist.Normal(y.float(), 0.1).mask(torch.tensor([True, False])), obs=data
            )

    draws = run_mcmc(Gibbs(model), runner=VectorizedMCMC, num_samples=200, warmup_steps=5).draws[
        "y"
    ]
    assert_counts_follow(draws[0].sum(0), 200, np.array([1, 0.5]))


def test_large_energies_need_no_float64_on_the_device(device):
    table = (1e9 * (1 - torch.eye(2))).to(device)
    logits = torch.tensor([[[0, 0], [0, 1.5], [0, 0]]]).to(device)
    graph = FactorGraph.grid(logits=logits, pair_energies={(0, 1): table}).clamp([[0, -1, 1]])
    for method in ("exact", "trws", "anneal"):
        assert graph.map(method).labels.tolist() == [[0, 1, 1]]
    chance = graph.marginals("gibbs", num_chains=1000)[0, 1, 1]
    assert chance.device == device
    assert float(chance) == pytest.approx(0.8176, abs=0.01)


@pytest.mark.filterwarnings("ignore:On held-out simulations")
def test_a_posterior_takes_a_model_an_encoder_and_data_on_the_device(device, tmp_path):
    one = torch.ones(()).to(device)

    def model():
        loc = pyro.sample("loc", dist.Normal(0 * one, one))
        pyro.sample("y", dist.Normal(loc[..., None] * torch.ones(3).to(device), one).to_event(1))

    encoder = torch.nn.Linear(3, 2).to(device)
    options = {"encoder": encoder, "generator": "flow", "num_steps": 2}
    posterior = pyro_disco.AmortizedPosterior(model, ["y"], **options).fit(num_simulations=200)
    assert encoder.weight.device == device
    pyro_disco.save(posterior, tmp_path / "file")
    draws = []
    for fitted in (posterior, pyro_disco.load(tmp_path / "file", network=encoder)):
        torch.manual_seed(0)
        draws.append(fitted.sample({"y": torch.tensor([0.5, -0.5, 0.0]).to(device)}, 5)["loc"])
    assert_array_equal(*draws)
