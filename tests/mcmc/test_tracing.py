"""What the tracer says that each number can follow, against changing each pixel in turn."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from torch.nn import functional

from pyro_disco.mcmc.tracing.tracer import Tracer

SHAPE = (6, 8)
MEANS = torch.tensor([0.3, 1.1, 2.7])
WEIGHTS = torch.arange(1.0, 49).view(SHAPE) / 10
REGIONS = torch.arange(48) * 7 % 5
BAND = (torch.eye(48) + torch.eye(48).roll(3, 1))[:40]
KERNELS = torch.arange(1.0, 25).view(4, 1, 2, 3)


def image(z):
    return (MEANS[z] * WEIGHTS)[None, None]


def written_into(z):
    out = torch.zeros(2, *SHAPE)
    out[0] += MEANS[z]
    out[1, 1:].copy_(z[:-1])
    out.view(2, -1)[1, :8].add_(z[5] ** 2)
    return out


def by_mask(z):
    out = torch.ones(SHAPE)
    out[z == 1] = 5.0
    return out


EXACT = {
    "lookup": lambda z: MEANS[z],
    "lookup of rows": lambda z: torch.eye(3)[z].cumsum(-1)[..., :2],
    "lookup by pixel": lambda z: torch.arange(24.0).view(8, 3)[torch.arange(8), z],
    "lookup in the middle": lambda z: torch.arange(12.0).view(2, 3, 2)[:, z],
    "lookup of one": lambda z: torch.stack([MEANS[z[0, i]] for i in range(4)]),
    "embedding": lambda z: functional.embedding(z, torch.arange(6.0).view(3, 2)),
    "one hot": lambda z: functional.one_hot(z, 3).float() @ MEANS,
    "gather": lambda z: (WEIGHTS[..., None] * MEANS).gather(-1, z[..., None]),
    "scatter": lambda z: torch.zeros(*SHAPE, 3).scatter(-1, z[..., None], 1.0),
    "views": lambda z: z.T.flip(0).roll(2, 1)[::2].reshape(-1),
    "pad and join": lambda z: torch.cat([functional.pad(image(z), (1, 2), value=7.0)] * 2),
    "reflect": lambda z: functional.pad(image(z), (1, 1, 2, 0), mode="reflect"),
    "wrap": lambda z: functional.pad(image(z), (1, 1, 2, 0), mode="circular"),
    "some": lambda z: z[WEIGHTS > 2],
    "written into": written_into,
    "by mask": by_mask,
    "differences": lambda z: z.diff(dim=0) + 3 * z[1:],
    "rows": lambda z: z.sum(1),
    "total": lambda z: (z == 2).sum(),
    "softmax": lambda z: MEANS[z].softmax(0),
    "blur": lambda z: functional.conv2d(image(z), KERNELS, padding=2, stride=(2, 1), dilation=2),
    "blur in a row": lambda z: functional.conv1d(image(z)[0].transpose(0, 1), KERNELS[:, :, 0]),
    "depthwise": lambda z: functional.conv2d(image(z).view(1, 2, 3, 8), KERNELS, groups=2),
    "pool": lambda z: functional.avg_pool2d(image(z), 3, 2, 1, ceil_mode=True),
    "coarser": lambda z: functional.adaptive_avg_pool2d(image(z), (4, 3)),
    "finer": lambda z: functional.interpolate(image(z), scale_factor=1.5),
    "blocks": lambda z: z.view(3, 2, 2, 4).float().mean((1, 3)),
    "regions": lambda z: torch.zeros(5).index_add(0, REGIONS, MEANS[z].flatten()),
    "regions by scatter": lambda z: torch.zeros(5).scatter_add(0, REGIONS, MEANS[z].flatten()),
    "regions by counts": lambda z: REGIONS.bincount(MEANS[z].flatten()),
    "regions by put": lambda z: torch.zeros(5).index_put((REGIONS,), MEANS[z].flatten(), True),
    "matrix": lambda z: BAND @ MEANS[z].flatten(),
    "matrix on the right": lambda z: MEANS[z].view(1, -1) @ BAND.T,
    "sparse matrix": lambda z: torch.sparse.mm(BAND.to_sparse(), MEANS[z].view(-1, 1)),
    "einsum": lambda z: torch.einsum("ij,ij->j", WEIGHTS, MEANS[z]),
    "categorical": lambda z: dist.Categorical(logits=torch.diag(MEANS)[z]).log_prob(
        torch.tensor(1)
    ),
    "bernoulli": lambda z: dist.Bernoulli(logits=MEANS[z]).log_prob(torch.tensor(1.0)),
    "binomial": lambda z: dist.Binomial(9, logits=MEANS[z]).log_prob(torch.tensor(2.0)),
    "gamma": lambda z: dist.Gamma(MEANS[z], 1.0).log_prob(WEIGHTS),
    "beta": lambda z: dist.Beta(MEANS[z], 1.0).log_prob(WEIGHTS / 9),
    "student": lambda z: dist.StudentT(3 + z.float(), 0.0, MEANS[z]).log_prob(WEIGHTS),
    "log normal": lambda z: dist.LogNormal(MEANS[z], 1.0).log_prob(WEIGHTS),
    "negative binomial": lambda z: dist.NegativeBinomial(MEANS[z], 0.3).log_prob(torch.tensor(2.0)),
    "zero inflated": lambda z: dist.ZeroInflatedPoisson(MEANS[z], gate=torch.tensor(0.2)).log_prob(
        (WEIGHTS > 2).float()
    ),
    "colours": lambda z: dist.MultivariateNormal(
        MEANS[z, None] * torch.ones(2), (MEANS[:, None, None] * torch.eye(2))[z]
    ).log_prob(torch.ones(2)),
    "mixture by pixel": lambda z: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Normal(MEANS[z, None] * MEANS[:2], 1.0)
    ).log_prob(WEIGHTS),
}
WIDER = {
    "bilinear": lambda z: functional.interpolate(image(z), (3, 5), mode="bilinear"),
    "bicubic": lambda z: functional.interpolate(
        image(z), (9, 3), mode="bicubic", align_corners=True
    ),
    "max pool": lambda z: functional.max_pool2d(image(z), 2),
    "fourier": lambda z: torch.fft.irfft2(torch.fft.rfft2(MEANS[z]) * WEIGHTS[:, :5]),
    "sorted": lambda z: MEANS[z].sort(0).values,
    "class means": lambda z: torch.zeros(3).index_add(0, z.flatten(), WEIGHTS.flatten())[z],
    "class counts": lambda z: z.flatten().bincount(minlength=3),
    "through numpy": lambda z: torch.from_numpy(z.numpy().cumsum(0)),
    "through a list": lambda z: torch.tensor([z[0, 0], z[1, 1]]),
    "through a branch": lambda z: WEIGHTS if z[2, 2] == 1 else -WEIGHTS,
    "through a shape": lambda z: WEIGHTS * len(WEIGHTS[z == 1]),
    "through a slice": lambda z: WEIGHTS[: 1 + z[0, 0]].sum(0),
    "into out": lambda z: torch.cumsum(z, 1, out=torch.empty_like(z)),
    "as bytes": lambda z: z.view(torch.uint8),
    "without a rule": lambda z: torch.cdist(MEANS[z], WEIGHTS),
}


def traced(function):
    """(output, pixel)"""
    tracer = Tracer(48)
    with tracer.tracing():
        z = torch.ones(SHAPE, dtype=torch.long)
        tracer.assign(z, 1 + np.arange(48).reshape(SHAPE))
        sets = tracer.sets_of(function(z))
    return tracer.unions.members(tracer.unions.of(sets, tracer.escaped).ravel()).toarray()


def by_trial(function):
    found = np.zeros((function(torch.ones(SHAPE, dtype=torch.long)).numel(), 48), bool)
    for base in torch.randint(3, (3, 48)):
        before = function(base.view(SHAPE))
        for pixel, step in np.ndindex(48, 2):
            z = base.clone()
            z[pixel] = (z[pixel] + 1 + step) % 3
            found[:, pixel] |= (function(z.view(SHAPE)) != before).flatten().numpy()
    return found


@pytest.mark.parametrize("name", EXACT)
def test_the_form_gives_exactly_the_pixels_that_matter(name):
    np.testing.assert_array_equal(traced(EXACT[name]), by_trial(EXACT[name]))


@pytest.mark.parametrize("name", WIDER)
def test_the_form_misses_no_pixel(name):
    found = by_trial(WIDER[name])
    assert found.any()
    assert (traced(WIDER[name]) >= found).all()
