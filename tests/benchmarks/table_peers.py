"""The regressor's peers.

Each takes standardised data, and gives draws (num_samples, row, output).
"""

import copy

import numpy as np
import torch
from engression.loss_func import energy_loss_two_sample
from engression.models import StoNet
from ngboost import NGBRegressor
from ngboost.distns import MultivariateNormal, Normal


def ngboost_draws(x, y, new_x, num_samples, seed):
    family = Normal if y.shape[1] == 1 else MultivariateNormal(y.shape[1])
    fitted = NGBRegressor(family, verbose=False, random_state=seed).fit(
        x, y[:, 0] if family is Normal else y
    )
    found = fitted.pred_dist(new_x)
    noise = np.random.default_rng(seed).normal(size=(num_samples, len(new_x), y.shape[1]))
    if family is Normal:
        return found.loc[:, None] + found.scale[:, None] * noise
    return found.loc + np.einsum("nij,knj->kni", np.linalg.cholesky(found.cov), noise)


def engression_draws(x, y, new_x, num_samples, seed):
    """3 layers of 100, noise 16, no batch norm, rate 3e-3, batch 128, 3,000 steps, the best on a
    tenth of the rows.
    """
    torch.manual_seed(seed)
    x, y, new_x = (torch.tensor(part, dtype=torch.float32) for part in (x, y, new_x))
    held_out, rows = torch.randperm(len(x)).tensor_split([len(x) // 10])
    net = StoNet(x.shape[1], y.shape[1], num_layer=3, hidden_dim=100, noise_dim=16, add_bn=False)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    best = (np.inf, None)

    def loss(chosen):
        return energy_loss_two_sample(y[chosen], net(x[chosen]), net(x[chosen]), verbose=False)

    for step in range(1, 3001):
        optimizer.zero_grad()
        loss(rows[torch.randint(len(rows), (128,))]).backward()
        optimizer.step()
        if step % 50 == 0:
            with torch.no_grad():
                score = float(loss(held_out.repeat(1 + 2000 // len(held_out))))
            best = min(best, (score, copy.deepcopy(net)), key=lambda pair: pair[0])
    with torch.no_grad():
        return np.stack([best[1](new_x).numpy() for _ in range(num_samples)])
