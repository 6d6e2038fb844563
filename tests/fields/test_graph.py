import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, Factors
from tests.graphs import random_graph, random_grid
from tests.oracles import NaiveGraph

seeds = st.integers(0, 10**6)
POTTS = 1 - torch.eye(2)


@given(
    seeds, st.sampled_from([(2,), (1, 2, 3), (4,)]), st.sampled_from([0, 0.2]), st.integers(0, 2)
)
def test_energy_matches_a_naive_sum(seed, arities, forbidden, clamped):
    graph, naive = random_graph(seed, 4, 3, arities, forbidden, clamped)
    assert_allclose(graph.energy(naive.labellings()), naive.energy(naive.labellings()))


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        ((3, 4), [(0, 1), (1, 0), (1, -2), (-2, 1), (0, -1), (7, 0)]),
        ((1, 5), [(0, 2), (1, 0)]),
        ((2, 3, 2), [(1, 0, 0), (0, -1, 1), (0, 0, 1)]),
    ],
)
def test_grid_reads_tables_and_index_at_the_first_pixel(shape, offsets):
    graph, naive = random_grid(0, shape, 3, offsets)
    labels = torch.randint(3, (20, *shape))
    assert graph.event_shape == shape
    assert_allclose(graph.energy(labels), naive.energy(labels.flatten(1)))


def test_logits_are_negated_energies():
    logits = torch.randn(5, 3)
    assert_allclose(FactorGraph(logits=logits).marginals(), logits.softmax(-1), rtol=1e-5)


def test_batched_index_and_clamps_give_each_graph_its_own_answer():
    unary = np.random.default_rng(0).normal(size=(3, 2))
    tables = torch.randn(4, 2, 2)
    variables = [[0, 1], [2, 1]]
    index = torch.tensor([[0, 1], [2, 3], [1, 1]])
    given = torch.tensor([[[-1, -1, -1]], [[-1, 1, -1]]])
    group = Factors(variables, energies=tables, index=index)
    graph = FactorGraph(energies=unary, factors=[group]).clamp(given)
    assert graph.batch_shape == (2, 3)
    for row, column in np.ndindex(2, 3):
        clamped = unary + np.array([[0, 0], [np.inf if row else 0, 0], [0, 0]])
        naive = NaiveGraph(
            clamped, list(zip(variables, tables[index[column]].numpy(), strict=True))
        )
        assert_allclose(graph.marginals()[row, column], naive.marginals(), atol=1e-6)
        assert_allclose(graph.map().energy[row, column], naive.minimum(), atol=1e-6)


def test_plates_expand_the_batch_with_independent_draws():
    given = torch.tensor([[[0] + [-1] * 29], [[1] + [-1] * 29]])
    graph = FactorGraph(energies=torch.zeros(2, 1, 30, 2)).clamp(given)
    with pyro.plate("outer", 4, dim=-3), pyro.plate("inner", 3, dim=-1):
        draws = pyro.sample("y", graph)
    assert draws.shape == (4, 2, 3, 30)
    assert draws.dtype == torch.int64
    assert len(draws.flatten(0, 2).unique(dim=0)) == 24
    assert (draws[..., 0] == torch.tensor([[0], [1]])).all()


@pytest.mark.parametrize(
    "quantity",
    [
        lambda graph, y: graph.energy(y),
        lambda graph, y: graph.log_prob(y),
        lambda graph, y: graph.pseudolikelihood().log_prob(y),
        lambda graph, y: graph.marginals(),
    ],
)
def test_gradients_match_finite_differences_beside_infinities(quantity):
    forbid = torch.tensor([[0, torch.inf, 0], [0, 0, 0], [torch.inf] * 3])

    def function(logits, table):
        graph = FactorGraph.grid(
            logits=logits, pair_energies={(0, 1): table + forbid, (1, 0): table}
        )
        return quantity(graph.clamp([[-1, -1], [1, -1]]), torch.tensor([[0, 2], [1, 1]]))

    inputs = (
        torch.randn(2, 2, 3).double().requires_grad_(),
        torch.randn(3, 3).double().requires_grad_(),
    )
    assert torch.autograd.gradcheck(function, inputs)


def test_input_as_people_have_it_gives_the_same_energy():
    unary = np.arange(8).reshape(2, 2, 2)
    labels = np.array([[0, 1], [1, 1]])
    expected = 0 + 3 + 5 + 7 + 1
    for form in (
        unary,
        unary.tolist(),
        unary.astype(">f4"),
        unary[::-1].copy()[::-1],
        torch.tensor(unary).half(),
    ):
        graph = FactorGraph.grid(energies=form, pair_energies={(0, 1): [[0, 1], [1, 0]]})
        for value in (
            labels,
            labels.astype(bool),
            labels.astype(np.uint16),
            labels.astype(float),
            labels.tolist(),
        ):
            assert graph.energy(value) == expected


def two_variables(*factors):
    return FactorGraph(energies=torch.zeros(2, 2), factors=factors)


def grid(pair_energies):
    return FactorGraph.grid(energies=torch.zeros(3, 3, 2), pair_energies=pair_energies)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FactorGraph(), "either energies= .* or logits="),
        (lambda: FactorGraph(energies=torch.zeros(3)), r"energies has shape \(3,\). Give it"),
        (lambda: FactorGraph(energies=[[0, torch.nan]]), "energies holds NaN. Use finite"),
        (
            lambda: FactorGraph(logits=[[0, torch.inf]]),
            "logits makes a label infinitely likely. Only -inf",
        ),
        (lambda: FactorGraph(energies=[[0, 0], [torch.inf] * 2]), r"No label is left .* \(1,\)"),
        (
            lambda: FactorGraph(energies=[[0, torch.inf]]).clamp([1]),
            "given sets it to a label that the graph forbids",
        ),
        (lambda: Factors([0, 1], energies=POTTS), r"variables must have shape .* \[\[0, 1\]\]"),
        (lambda: Factors([[1, 1]], energies=POTTS), "variables lists a variable twice"),
        (
            lambda: Factors([[0, 1]], energies=torch.zeros(3, 2, 2)),
            "3 tables for 1 factors. Pass index",
        ),
        (lambda: Factors([[0, 1]], energies=POTTS, index=[1]), "index holds 1, outside"),
        (
            lambda: two_variables(Factors([[0, 2]], energies=POTTS)),
            r"factors\[0\].variables holds 2",
        ),
        (
            lambda: two_variables(Factors([[0, 1]], energies=torch.eye(3))),
            "tables of shape .* Resize",
        ),
        (lambda: grid({(0, 0): POTTS}), "non-zero tuple"),
        (lambda: grid({(0, 1): torch.eye(3)}), "the unaries have 2 labels on their last axis"),
        (
            lambda: grid({(0, 1): (POTTS[None], torch.zeros(3, 2))}),
            "index image .* Give it the grid's shape",
        ),
        (
            lambda: grid({(0, 1): (POTTS[None], torch.ones(3, 3))}),
            "index image .* holds 1, outside",
        ),
        (lambda: two_variables().energy([0, 2]), "value holds 2, outside the range 0 to 1"),
        (
            lambda: two_variables().log_prob([0, -1]),
            "If -1 marks missing ones, sample the model with Gibbs",
        ),
        (lambda: two_variables().energy([0, 0.5]), "value holds NaN, infinite or fractional"),
        (
            lambda: two_variables().energy([0]),
            r"value has shape \(1,\). Pass one label per variable",
        ),
        (lambda: two_variables().clamp([0, 255]), "given holds 255"),
        (lambda: two_variables().marginals("bp"), "method must be one of"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_nan_from_a_later_update_is_refused():
    table = torch.zeros(2, 2)
    graph = grid({(0, 1): table})
    table.fill_(torch.nan)
    with pytest.raises(ValueError, match="changed since the graph was built holds NaN"):
        graph.map("anneal")


def test_half_precision_tables():
    assert_allclose(
        grid({(0, 1): POTTS.half()}).pseudolikelihood().log_prob(torch.eye(3)),
        grid({(0, 1): POTTS}).pseudolikelihood().log_prob(torch.eye(3)),
    )
