import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import NUTS

from pyro_disco import FactorGraph, Gibbs
from tests.graphs import run_mcmc


@pytest.mark.parametrize("share_unknown", [0.0, 0.4])
def test_its_mean_gradient_is_the_likelihoods(share_unknown):
    logits = torch.randn(3, 3, 3, requires_grad=True)
    table = (0.5 * torch.randn(3, 3)).requires_grad_()
    graph = FactorGraph.grid(logits=logits, pair_energies={(0, 1): table, (1, 0): table})
    labels = torch.randint(3, (3, 3)).masked_fill(torch.rand(3, 3) < share_unknown, -1)
    exact = graph.clamp(labels).log_partition() - graph.log_partition()
    contrast = graph.contrastive().log_prob(labels.expand(20_000, 3, 3)).mean()
    gradients = [
        torch.autograd.grad(objective, (logits, table), retain_graph=True)
        for objective in (exact, contrast)
    ]
    for expected, found in zip(*gradients, strict=True):
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


def test_svi_finds_the_coupling_of_a_large_field():
    flat = torch.zeros(32, 32, 3)
    labels = FactorGraph.potts(0.8, logits=flat, num_sweeps=100).sample((4,))

    def model():
        graph = FactorGraph.potts(pyro.param("coupling", torch.tensor(0.1)), logits=flat)
        with pyro.plate("images", 4):
            pyro.sample("y", graph.contrastive(), obs=labels)

    optimiser = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.98})
    svi = pyro.infer.SVI(model, lambda: None, optimiser, pyro.infer.Trace_ELBO())
    for _ in range(150):
        svi.step()
    assert abs(pyro.param("coupling") - 0.8) < 0.04


@pytest.mark.parametrize("kernel", [Gibbs, NUTS])
def test_mcmc_refuses_it(kernel):
    def model():
        coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0))
        graph = FactorGraph.potts(coupling, logits=torch.zeros(3, 3, 2))
        pyro.sample("y", graph.contrastive(), obs=torch.zeros(3, 3))

    with pytest.raises(ValueError, match="no density for MCMC"):
        run_mcmc(kernel(model), num_samples=2)


def test_forbidden_labels_are_refused():
    graph = FactorGraph.potts(1.0, logits=torch.zeros(1, 2, 2)).clamp([[1, -1]])
    with pytest.raises(ValueError, match="labels that the graph forbids"):
        graph.contrastive().log_prob([[0, 0]])
