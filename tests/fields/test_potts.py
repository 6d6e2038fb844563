"""Potts models, weights and distance tables, against enumeration and against dense tables."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.infer import Predictive
from scipy import sparse

from pyro_disco import FactorGraph, Factors
from pyro_disco.fields.solvers import trws
from pyro_disco.fields.tables import WeightedTables
from tests.oracles import NaiveGraph, assert_counts_follow, naive_grid

EDGES = np.array([[0, 1], [1, 2], [3, 1], [0, 3]])
WEIGHTS = np.array([1.5, 0.7, 0.4, 2.0])
LOGITS = np.random.default_rng(0).normal(size=(4, 3))
MATRIX = sparse.coo_array((WEIGHTS, EDGES.T), shape=(4, 4))
NEAR = [(0, 1), (1, 0)]


def assert_same(graph, naive):
    labellings = naive.labellings()
    shaped = labellings.reshape(-1, *graph.event_shape)
    assert_allclose(graph.log_prob(shaped).exp(), naive.probabilities(), rtol=1e-5)


@pytest.mark.parametrize(
    ("edges", "weights"),
    [
        (EDGES, WEIGHTS),
        (EDGES.T, WEIGHTS),
        (np.vstack([EDGES, EDGES[:, ::-1]]), np.tile(WEIGHTS, 2)),
        (np.vstack([[2, 2], EDGES]), np.append(9, WEIGHTS)),
        (MATRIX, None),
        (sparse.csr_matrix(MATRIX + MATRIX.T + sparse.eye(4)), None),
        ((MATRIX + MATRIX.T).toarray(), None),
        (torch.tensor(MATRIX.toarray()).to_sparse(), None),
    ],
    ids=["list", "columns", "both ways", "loop", "sparse", "symmetric", "dense", "torch"],
)
def test_neighbours_in_any_usual_form_give_one_model(edges, weights):
    factors = [(pair, -0.6 * w * np.eye(3)) for pair, w in zip(EDGES, WEIGHTS, strict=True)]
    graph = FactorGraph.potts(0.6, logits=LOGITS, edges=edges, weights=weights)
    assert_same(graph, NaiveGraph(-LOGITS, factors))


def test_a_grid_has_four_neighbours_or_those_of_its_weights():
    logits = np.random.default_rng(1).normal(size=(2, 3, 2))
    first = np.zeros((2, 3), int)
    plain = dict.fromkeys(NEAR, (-0.7 * np.eye(2)[None], first))
    assert_same(FactorGraph.potts(0.7, logits=logits), naive_grid(-logits, plain))

    image = np.random.default_rng(2).normal(size=(2, 3))
    tables = -0.7 * image.reshape(-1, 1, 1) * np.eye(2)
    pairs = {(1, -1): (tables, np.arange(6).reshape(2, 3)), (0, 1): plain[0, 1]}
    for weights in (image, image[:1, 1:]):
        graph = FactorGraph.potts(0.7, logits=logits, weights={(1, -1): weights, (0, 1): 1})
        assert_same(graph, naive_grid(-logits, pairs))


def weighted_and_dense(num_labels, base, signed=False, side=6):
    rng = np.random.default_rng(0)
    unary = 2 * rng.normal(size=(side, side, num_labels))
    images = {offset: rng.random((side, side)) - 0.4 * signed for offset in NEAR}
    index = np.arange(side**2).reshape(side, side)
    dense = {offset: (image.reshape(-1, 1, 1) * base, index) for offset, image in images.items()}
    return (
        FactorGraph.grid(
            energies=unary, pair_energies=dict.fromkeys(NEAR, base), pair_weights=images
        ),
        FactorGraph.grid(energies=unary, pair_energies=dense),
    )


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize("num_labels", [2, 3])
def test_weights_equal_a_table_for_each_factor(num_labels, scale):
    base = scale * np.random.default_rng(1).normal(size=(num_labels, num_labels))
    given = torch.randint(-6, num_labels, (6, 6)).clamp(min=-1)
    graph, dense = (free.clamp(given) for free in weighted_and_dense(num_labels, base, signed=True))
    labels = dense.sample((3,))
    assert_allclose(graph.energy(labels), dense.energy(labels))
    assert_allclose(graph.log_prob(labels), dense.log_prob(labels), atol=1e-6)
    objectives = [field.pseudolikelihood().log_prob(labels) for field in (graph, dense)]
    assert_allclose(*objectives, atol=1e-6)
    least = dense.map("exact").energy
    best = graph.map("trws")
    assert best.lower_bound - 1e-5 * abs(least) <= least <= best.energy + 1e-9
    assert_allclose(best.energy, dense.map("trws").energy, rtol=1e-3)
    if scale == 1:
        frequencies = graph.marginals("gibbs", num_chains=500, num_sweeps=40).numpy()
        assert_counts_follow((500 * frequencies).round(), 500, dense.marginals().numpy())


def test_no_table_is_built_for_each_weight(monkeypatch):
    monkeypatch.delattr(WeightedTables, "dense")
    graph, _ = weighted_and_dense(16, 1 - np.eye(16), signed=True, side=20)
    labels = graph.map().labels
    assert graph.marginals("gibbs", num_sweeps=5).shape == (20, 20, 16)
    assert graph.pseudolikelihood().log_prob(labels) < 0


DISTANCES = abs(np.arange(12)[:, None] - np.arange(12))
SHAPES = {
    "Potts": 2.0 * (DISTANCES > 0),
    "agreement": -2.0 * np.eye(12),
    "truncated linear": 0.3 * np.minimum(DISTANCES, 6),
    "cut between steps": np.minimum(0.7 * DISTANCES, 2.5),
    "linear": 0.3 * DISTANCES,
    "truncated quadratic": 0.2 * np.minimum(DISTANCES**2, 12),
    "two steps": np.array([0, 0.5, *[3] * 10])[DISTANCES],
    "a dip": np.array([0, 3, 0.5, *[3] * 9])[DISTANCES],
}


@pytest.mark.parametrize("name", SHAPES)
def test_distance_tables_are_recognised_and_pass_the_dense_messages(name, monkeypatch):
    graphs = weighted_and_dense(12, SHAPES[name], side=8)
    found = []
    find = trws.find_distances
    monkeypatch.setattr(
        trws, "find_distances", lambda tables: found.append(find(tables)) or found[-1]
    )
    bounds = [graph.map("trws", num_sweeps=3).lower_bound for graph in graphs]
    assert all((distances.reach >= 0).all() for distances in found)
    monkeypatch.setattr(trws, "find_distances", lambda tables: None)
    assert_allclose(bounds, graphs[1].map("trws", num_sweeps=3).lower_bound, rtol=1e-5)


def test_gradients_reach_the_coupling_and_the_weights():
    inputs = [
        torch.tensor(values, requires_grad=True) for values in (np.float64(0.6), WEIGHTS, LOGITS)
    ]

    def log_prob(coupling, weights, logits):
        graph = FactorGraph.potts(coupling, logits=logits, edges=EDGES, weights=weights)
        return graph.log_prob([0, 1, 1, 2])

    assert torch.autograd.gradcheck(log_prob, inputs)
    assert torch.autograd.gradgradcheck(log_prob, inputs)


def test_a_weight_of_zero_lifts_a_constraint():
    different = torch.eye(2).masked_fill(torch.eye(2) > 0, torch.inf)
    group = Factors([[0, 1], [1, 2]], energies=different, weights=[0.0, 2.0])
    graph = FactorGraph(energies=torch.zeros(3, 2), factors=[group])
    assert_allclose(graph.log_partition(), np.log(4), rtol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda coupling: FactorGraph.potts(coupling, logits=torch.zeros(3, 3, 2)),
        lambda coupling: FactorGraph.grid(
            logits=torch.zeros(3, 3, 2),
            pair_energies=dict.fromkeys(NEAR, -coupling[..., None, None] * torch.eye(2)),
        ),
    ],
    ids=["potts", "tables"],
)
def test_each_graph_of_a_batch_has_its_own_coupling(build):
    couplings = torch.tensor([-30.0, 30.0]).repeat(10)
    labels = torch.randint(2, (3, 3))
    one_by_one = [build(coupling).log_prob(labels) for coupling in couplings]
    assert_allclose(build(couplings).log_prob(labels), one_by_one, rtol=1e-6)

    def model():
        pyro.sample("z", build(pyro.sample("coupling", dist.Normal(0.0, 1.0))))

    z = Predictive(model, {"coupling": couplings}, parallel=True)()["z"].reshape(20, 9)
    assert torch.equal(z[:, 0] == z[:, 1], couplings > 0)


def on_edges(edges, weights=None, coupling=1.0):
    return FactorGraph.potts(coupling, logits=LOGITS, edges=edges, weights=weights)


def on_a_grid(table, **options):
    return FactorGraph.grid(logits=torch.zeros(3, 4, 2), pair_energies={(0, 1): table}, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: on_edges([[0, 1], [0, 1], [1, 2]]), r"pair \[0, 1\] 2 times"),
        (lambda: on_edges([[1, 4], [1, 2], [2, 3]]), "Number the variables from 0"),
        (lambda: on_edges(MATRIX + 2 * MATRIX.T), "row-standardised"),
        (lambda: on_edges(MATRIX, WEIGHTS), "entries are the weights"),
        (lambda: on_edges(sparse.eye(5)), "have 4 variables"),
        (lambda: on_edges(EDGES, WEIGHTS[:3]), "one weight per edge"),
        (lambda: on_edges(EDGES, WEIGHTS * np.nan), "NaN or infinite weights"),
        (lambda: on_edges(EDGES, coupling=np.nan), "coupling holds NaN"),
        (lambda: on_edges(EDGES, np.ones((2, 4)), np.ones(3)), "does not broadcast"),
        (lambda: FactorGraph.potts(1, logits=LOGITS), "pass edges"),
        (lambda: on_a_grid(torch.zeros(3, 4, 2, 2)), "a table for each pixel"),
        (lambda: on_a_grid(torch.eye(2), pair_weights={(1, 0): 1}), "pair_energies lacks"),
        (lambda: on_a_grid(torch.eye(2), pair_weights={(0, 1): np.ones((4, 3))}), "grid's shape"),
        (lambda: on_a_grid([[0, np.inf], [0, 0]], pair_weights={(0, 1): -1}), "negative weight"),
        (
            lambda: FactorGraph.potts(
                1, logits=np.zeros((3, 3, 2)), weights={(0, 1): 1, (0, -1): 1}
            ),
            "every such pair twice",
        ),
    ],
)
def test_bad_neighbours_and_weights_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
