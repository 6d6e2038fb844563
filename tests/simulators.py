"""Simulators with known answers, for the tests and the benchmarks."""

import math

import pyro
import pyro.distributions as dist
import torch

from pyro_disco import Implicit

STANDARD = dist.Normal(0.0, 1.0)


def box(bound, size):
    return dist.Uniform(-bound * torch.ones(size), bound).to_event(1)


# The three of sbibm (Lueckmann et al. 2021). Each maps (…, parameter) to (…, datum).


def two_moons(theta):
    first, second = theta.unbind(-1)
    angle = (torch.rand_like(first) - 0.5) * math.pi
    radius = 0.1 + 0.01 * torch.randn_like(first)
    across = radius * angle.cos() + 0.25 - (first + second).abs() / math.sqrt(2)
    along = radius * angle.sin() + (second - first) / math.sqrt(2)
    return torch.stack([across, along], -1)


def gaussian_mixture(theta):
    scale = torch.where(torch.rand_like(theta[..., :1]) < 0.5, 1.0, 0.1)
    return theta + scale * torch.randn_like(theta)


def slcp(theta):
    mean_x, mean_y, root_x, root_y, angle = theta[..., None].unbind(-2)
    first, second = torch.randn(2, *theta.shape[:-1], 4)
    correlated = angle.tanh() * first + second / angle.cosh()
    points = [mean_x + root_x**2 * first, mean_y + root_y**2 * correlated]
    return torch.stack(points, -1).flatten(-2)


TASKS = {
    "two_moons": (box(1.0, 2), two_moons),
    "gaussian_mixture": (box(10.0, 2), gaussian_mixture),
    "slcp": (box(3.0, 5), slcp),
}


def task_model(name):
    prior, simulator = TASKS[name]
    pyro.deterministic("x", simulator(pyro.sample("theta", prior)))


# Three that a score cannot learn.


def poisson_counts(y=None, size=200):
    log_rate = pyro.sample("log_rate", dist.Normal(0.0, 2.0))
    with pyro.plate("data", size):
        pyro.sample("y", Implicit(lambda z: torch.poisson(log_rate.exp() + 0 * z), STANDARD), obs=y)


def hidden_autoregression(y=None, length=100):
    rho = pyro.sample("rho", dist.Uniform(-0.99, 0.99))

    def generate(noise):
        shocks = noise[..., 0].split(1, -1)
        states = [shocks[0]]
        for shock in shocks[1:]:
            states.append(rho * states[-1] + (1 - rho**2).sqrt() * shock)
        return torch.cat(states, -1) + 0.2 * noise[..., 1]

    with pyro.plate("time", length):
        pyro.sample("y", Implicit(generate, STANDARD.expand([2]).to_event(1)), obs=y)


def moving_average(y=None, length=100):
    """MA(2), on the triangle where it can be identified."""
    first = pyro.sample("first", dist.Uniform(-2.0, 2.0))
    second = pyro.sample("second", dist.Uniform(first.abs() - 1, 1.0))

    def generate(noise):
        return (
            noise[..., 2:]
            + first[..., None] * noise[..., 1:-1]
            + second[..., None] * noise[..., :-2]
        )

    noise = STANDARD.expand([length + 2]).to_event(1)
    pyro.sample("y", Implicit(generate, noise, length), obs=y)


def g_and_k_quantile(z, a, b, g, k):
    return a + b * (1 + 0.8 * (g * z / 2).tanh()) * (1 + z**2) ** k * z
