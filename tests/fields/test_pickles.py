"""Graphs pickle as plain tensors, and their copies behave as they do."""

import copy
import io
import pickle
import threading

import pytest
import torch

from pyro_disco import FactorGraph, Factors
from tests.fields.test_tables import WeightedPotts
from tests.graphs import ising

LABELS = torch.eye(3).long()


def through_a_pickle(value):
    return pickle.loads(pickle.dumps(value))


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


copiers = pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_pickle, through_torch])


@pytest.mark.parametrize(
    "build",
    [
        lambda: ising(3, 0.5, num_sweeps=7).clamp(2 * LABELS - 1).expand((2,)),
        lambda: FactorGraph.potts(torch.tensor([0.3, 0.9]), logits=torch.randn(3, 3, 2)),
        lambda: ising(3, 0.5).pseudolikelihood(),
        lambda: ising(3, 0.5).contrastive(3),
    ],
    ids=["dense", "weighted", "pseudolikelihood", "contrastive"],
)
def test_a_pickle_names_one_loader_and_holds_no_plan(build):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    field = build()
    field.sample()  # which leaves a plan in the graph
    twin = Watcher(io.BytesIO(pickle.dumps(field))).load()
    assert {name for name in named if "pyro" in name} == {"pyro_disco.fields.pickles.restore_field"}
    assert type(twin) is type(field)
    assert vars(twin).keys() >= vars(field).keys()
    log_probs = []
    for distribution in (field, twin):
        torch.manual_seed(0)
        log_probs.append(distribution.log_prob(LABELS))
    assert torch.equal(*log_probs)


@copiers
def test_a_copy_has_its_own_tensors_and_gradients_reach_them(duplicate):
    tables = torch.randn(1, 2, 2, requires_grad=True)
    group = Factors([[0, 1]], energies=tables)
    graph = FactorGraph(energies=torch.zeros(2, 2), factors=[group])
    new_graph, new_group, new_tables = duplicate((graph, group, tables))
    new_graph.log_prob([0, 1]).backward()
    assert tables.grad is None
    graph.log_prob([0, 1]).backward()
    assert torch.equal(new_tables.grad, tables.grad)
    new_group.energies = torch.zeros(1, 2, 2)
    assert new_graph.energy([0, 1]) == 0
    assert graph.energy([0, 1]) == tables[0, 0, 1]


class Named(FactorGraph):
    def __init__(self, name):
        super().__init__(energies=torch.eye(2))
        self.name = name
        self.itself = self


class Locked(FactorGraph):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


@copiers
def test_a_subclass_keeps_its_type_its_attributes_and_its_own_way_to_pickle(duplicate):
    locked = Locked(energies=torch.eye(2))
    locked.lock = threading.Lock()
    named, twin = duplicate((Named("first"), locked))
    assert (type(named), named.name, named.itself) == (Named, "first", named)
    assert twin.lock is not locked.lock
    assert named.energy([0, 0]) == twin.energy([0, 0]) == 1


@copiers
def test_a_users_family_of_tables_is_kept(duplicate):
    pair = Factors([[0, 1]], energies=torch.zeros(3, 3))
    group = Factors.trusted(pair.variables, WeightedPotts(torch.ones(1).double()), pair.index)
    assert type(duplicate(group).tables) is WeightedPotts


def test_an_expanded_graph_shares_its_plans():
    graph = ising(3, 0.5)
    assert graph.expand((2,))._plans is graph._plans
