"""How often the 90% intervals of scored likelihoods hold, with the automatic weight."""

import sys
import time
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_median
from pyro.optim import ClippedAdam

from pyro_disco import DiscoNet, EnergyScoreELBO, Implicit, scored
from pyro_disco.dissimilarities import GaussianKernel, MeanJointError
from pyro_disco.scoring.losses import EUCLIDEAN
from tests.simulators import STANDARD, g_and_k_quantile

ROOT = torch.linalg.cholesky(0.4 * torch.eye(10) + 0.6).T * torch.logspace(-0.5, 0.5, 10)
G_AND_K = torch.tensor([3.0, 1.0, 2.0, 0.5])

# Each model has `count` independent problems, so that one fit gives many intervals.


def groups(count, y=None):
    noise = torch.tensor([10.0, 1.0]).repeat(count // 2)
    with pyro.plate("groups", count):
        loc = pyro.sample("loc", dist.Normal(0.0, 5.0))
        log_scale = pyro.sample("log_scale", dist.Normal(noise.log(), 0.5))
        with pyro.plate("data", 12):
            pyro.sample("y", Implicit(lambda z: loc + log_scale.exp() * z, STANDARD), obs=y)


def regression(count, y=None, is_exact=False):
    x = torch.linspace(-1, 1, 30)[:, None]
    with pyro.plate("problems", count):
        intercept = pyro.sample("intercept", STANDARD)
        slope = pyro.sample("slope", STANDARD)
        growth = pyro.sample("growth", dist.Normal(1.5, 0.5))
        with pyro.plate("data", len(x)):
            mean, sd = intercept + slope * x, (growth * x).exp()
            simulator = Implicit(lambda z: mean + sd * z, STANDARD)
            pyro.sample("y", dist.Normal(mean, sd) if is_exact else simulator, obs=y)


def exact_regression(count, y=None):
    """To tell the guide's error from the score's."""
    regression(count, y, is_exact=True)


def correlated(count, y=None):
    noise = STANDARD.expand([10]).to_event(1)
    with pyro.plate("problems", count):
        mean = pyro.sample("mean", noise)
        with pyro.plate("data", 20):
            pyro.sample("y", Implicit(lambda z: mean + z @ ROOT, noise, 10), obs=y)


def g_and_k(count, y):
    standard = dist.Normal(y.new_zeros(()), 1.0)
    with pyro.plate("problems", count):
        theta = pyro.sample("theta", dist.Normal(y.new_zeros(4), 10.0).to_event(1))
        with pyro.plate("data", len(y)):
            quantile = lambda z: g_and_k_quantile(z, *theta.unbind(-1))  # noqa: E731
            pyro.sample("y", Implicit(quantile, standard), obs=y)


def by_svi(model, args, make_guide=AutoNormal, num_steps=500, rate=0.15, decay=0.05):
    pyro.clear_param_store()
    guide = make_guide(model, init_loc_fn=init_to_median)
    optimizer = ClippedAdam({"lr": rate, "lrd": decay ** (1 / num_steps), "clip_norm": 1e3})
    elbo = Trace_ELBO() if model is exact_regression else EnergyScoreELBO()
    svi = SVI(model, guide, optimizer, elbo)
    for _ in range(num_steps):
        svi.step(*args)
    with torch.no_grad():
        draws = [guide(*args) for _ in range(400)]
    return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}


def guide_by_problem(model, init_loc_fn):
    """A full covariance within each problem, and none between them."""
    shapes = {"mean": 10} if model is correlated else {"intercept": 1, "slope": 1, "growth": 1}
    size = sum(shapes.values())

    def guide(count, y):
        loc = pyro.param("locs", torch.zeros(count, size))
        scales = pyro.param("log_scales", torch.full((count, size, 1), -1.0)).exp()
        lower = pyro.param("lower", torch.zeros(count, size, size)).tril(-1) + torch.eye(size)
        with pyro.plate("problems", count):
            normal = dist.MultivariateNormal(loc, scale_tril=scales * lower)
            joint = pyro.sample("joint", normal, infer={"is_auxiliary": True})
            parts = [part.squeeze(-1) for part in joint.split(list(shapes.values()), -1)]
            return {
                name: pyro.sample(name, dist.Delta(part, event_dim=part.dim() - 1))
                for name, part in zip(shapes, parts, strict=True)
            }

    return guide


def by_blocked_svi(model, args):
    return by_svi(model, args, guide_by_problem, num_steps=1000, rate=0.08)


def by_nuts(model, args, depth=4):
    pyro.set_rng_seed(int(torch.randint(2**31, ())))  # which sets the fixed noise
    kernel = NUTS(scored(model), max_tree_depth=depth, init_strategy=init_to_median)
    mcmc = MCMC(kernel, 200, warmup_steps=150, disable_progbar=True)
    mcmc.run(*args)
    return mcmc.get_samples()


def covers(draws, truth):
    low, high = draws.quantile(torch.tensor([0.05, 0.95]), dim=0)
    return ((low <= truth) & (truth <= high)).float().numpy()


def report(model, infer, count, num_fits):
    start = time.process_time()
    hits = {}
    for _ in range(num_fits):
        truth = {
            name: values[0] for name, values in Predictive(model, num_samples=1)(count).items()
        }
        for name, draws in infer(model, (count, truth["y"])).items():
            is_covered = covers(draws, truth[name].reshape(draws.shape[1:]))
            parts = (
                {"noisy ": is_covered[::2], "quiet ": is_covered[1::2]}
                if model is groups
                else {"": is_covered}
            )
            for kind, part in parts.items():
                hits.setdefault(kind + name, []).extend(part.ravel())
    figures = ", ".join(
        f"{name} {np.mean(flags):.1%} of {len(flags)}" for name, flags in hits.items()
    )
    print(f"  {model.__name__}: {figures}; {time.process_time() - start:.0f} s")


def exact_covariance_of_g_and_k(size):
    """By the Fisher information of the true density, which is φ(z) / Q′(z)."""
    z = STANDARD.icdf((torch.arange(20_000).double() + 0.5) / 20_000).requires_grad_()
    theta = G_AND_K.double()[:, None].repeat(1, len(z)).requires_grad_()
    total = g_and_k_quantile(z, *theta).sum()
    slope, by_theta = torch.autograd.grad(total, [z, theta], create_graph=True)
    along, direct = torch.autograd.grad((-(z**2) / 2 - slope.log()).sum(), [z, theta])
    scores = (direct - along * by_theta / slope).detach()
    return (size * scores.cov()).inverse().float()


def guide_of_g_and_k(model, init_loc_fn):
    """In plain coordinates, Adam needs thousands of steps, even under the exact likelihood.

    So it works where the exact posterior is white. It starts 3 sds off, and twice as wide.
    """
    root = torch.linalg.cholesky(exact_covariance_of_g_and_k(1000))

    def guide(count, y):
        loc = pyro.param("locs", lambda: 3 * torch.randn(count, 4).sign().to(y))
        scales = pyro.param("log_scales", y.new_full((count, 4, 1), 0.7)).exp()
        lower = pyro.param("lower", y.new_zeros(count, 4, 4)).tril(-1) / 3 + torch.eye(4).to(y)
        mean, scale = G_AND_K.to(y) + loc @ root.T.to(y), root.to(y) @ (scales * lower)
        with pyro.plate("problems", count):
            theta = dist.MultivariateNormal(mean, scale_tril=scale)
            return {"theta": pyro.sample("theta", theta)}

    return guide


def shapes(num_fits=40, count=10, size=1000):
    """On a GPU if there is one, since it takes 40 minutes without."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hits, sds = [], []
    for _ in range(num_fits):
        y = g_and_k_quantile(torch.randn(size, count), *G_AND_K).to(device)
        draws = by_svi(g_and_k, (count, y), guide_of_g_and_k, 400, 0.15, 0.07)["theta"].cpu()
        hits.extend(covers(draws, G_AND_K))
        sds.extend(draws.std(0).numpy())
    ratios = np.mean(sds, 0) / exact_covariance_of_g_and_k(size).diagonal().sqrt().numpy()
    print(
        f"  A, B, g, k, {len(hits)} times: cover {np.mean(hits, 0).round(3)}; sd over the exact "
        f"{ratios.round(2)}"
    )


def under_svi():
    report(groups, by_svi, 800, 1)
    report(regression, by_blocked_svi, 600, 1)
    report(correlated, by_blocked_svi, 40, 1)


def groups_under_nuts():
    report(groups, by_nuts, 80, 10)


def regression_under_nuts():
    """A depth of 4 gives 30 effective draws, with which even the exact likelihood covers 85%."""
    report(regression, partial(by_nuts, depth=5), 40, 10)


def beside_a_network(size, dissimilarity=EUCLIDEAN, num_fits=10, count=40, rows=50):
    """Each trial has an effect of its own. One network learns the rest of them all."""
    shape = {1: (), 6: (2, 3)}.get(size, (size,))
    covariance = 0.4 * torch.eye(size) + 0.6
    root = torch.linalg.cholesky(covariance).T
    hits, sds, exact = [], [], []
    for _ in range(num_fits):
        x, effects = torch.randn(rows, count, 2), torch.randn(count)
        is_treated = (torch.arange(rows) % 2)[:, None, *[None] * len(shape)]
        y = ((x @ torch.randn(2, size) / 2).tanh() + torch.randn(rows, count, size) @ root).view(
            rows, count, *shape
        )
        y += effects.view(-1, *[1] * len(shape)) * is_treated
        net = DiscoNet(2, shape, hidden_dims=[2 * size + 16], noise_dim=size + 2)
        draws = fit_effects(net, x, is_treated, y, dissimilarity)
        hits.append(covers(draws, effects))
        sds.append(float(draws.std(0).mean()))
        exact.append(float(1 + rows / 2 * covariance.inverse().sum()) ** -0.5)
    print(
        f"  {size} outputs, {dissimilarity}: {np.mean(hits):.1%} of {np.size(hits)}; sd over the "
        f"exact {np.mean(sds) / np.mean(exact):.2f}"
    )


def fit_effects(net, x, is_treated, y, dissimilarity, num_steps=400):
    def model():
        pyro.module("net", net)
        with pyro.plate("trials", x.shape[1]):
            effect = pyro.sample("effect", STANDARD)
            shift = effect.view(-1, *[1] * len(net.output_shape)) * is_treated
            with pyro.plate("rows", len(x)):
                source = net(x)
                outcome = Implicit(
                    lambda z: source.generator(z) + shift, source.noise, net.output_shape
                )
                pyro.sample("y", outcome, obs=y)

    def options(name):
        return {
            "lr": 0.03 if "net" in name else 0.15,
            "lrd": 0.05 ** (1 / num_steps),
            "clip_norm": 1e9,
        }

    pyro.clear_param_store()
    guide = AutoNormal(model)
    svi = SVI(model, guide, ClippedAdam(options), EnergyScoreELBO(dissimilarity=dissimilarity))
    for _ in range(num_steps):
        svi.step()
    return torch.normal(
        *(part.effect.detach().expand(2000, -1) for part in (guide.locs, guide.scales))
    )


def counts(num_runs=400, size=30):
    """Poisson counts by inversion, under the density that a kernel without gradients sees."""
    hits, ratios = [], []

    def model(y):
        rate = pyro.sample("log_rate", dist.Normal(0.5, 1.0)).exp()
        shares = dist.Poisson(rate).log_prob(torch.arange(120.0)).exp().cumsum(0)
        source = Implicit(lambda u: torch.searchsorted(shares, u).float(), dist.Uniform(0.0, 1.0))
        with pyro.plate("data", size):
            pyro.sample("y", source, obs=y)

    for seed in range(num_runs):
        pyro.set_rng_seed(seed)
        truth = dist.Normal(0.5, 1.0).sample()
        y = torch.poisson(truth.exp().expand(size))
        near = (y.mean() + 0.02).log() + torch.linspace(-5, 5, 41) / (y.sum() + 1).sqrt()
        density = scored(model, fixed_noise=True)
        traces = [
            poutine.trace(poutine.condition(density, {"log_rate": at})).get_trace(y) for at in near
        ]
        found = torch.stack([trace.log_prob_sum() for trace in traces])
        exact = dist.Poisson(near.exp()).log_prob(y[:, None]).sum(0) - (near - 0.5) ** 2 / 2
        step = near[1] - near[0]
        ours, theirs = (
            near[dist.Categorical(logits=logits).sample((2000,))] + step * (torch.rand(2000) - 0.5)
            for logits in (found, exact)
        )
        hits.append(covers(ours, truth))
        ratios.append(float(ours.std() / theirs.std()))
    print(f"  {np.mean(hits):.1%} of {len(hits)}; sd over the exact {np.mean(ratios):.2f}")


PARTS = {
    "network-1": partial(beside_a_network, 1),
    "network-6": partial(beside_a_network, 6),
    "network-40": partial(beside_a_network, 40),
    "joints": partial(beside_a_network, 6, MeanJointError()),
    "kernel": partial(beside_a_network, 6, GaussianKernel(3.0)),
    "counts": counts,
    "svi": under_svi,
    "exact": partial(report, exact_regression, by_blocked_svi, 600, 1),
    "g-and-k": shapes,
    "nuts-groups": groups_under_nuts,
    "nuts-regression": regression_under_nuts,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    for part in sys.argv[1:] or PARTS:
        print(part)
        pyro.set_rng_seed(0)
        PARTS[part]()
