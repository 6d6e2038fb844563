"""Several small noise-fed networks that run as one batch.

Rows lie on every tensor's last axis, so that operations are vectorised even for one output.
"""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

NUM_MEMBERS = 5
NUM_BRANCHES = 3
_WIDTH = 64
_MOST_WAVES = 256
_WAVES_PER_COLUMN = 8
_FREQUENCY = 1.5
_NUM_PROBES = 32


class Encoded(NamedTuple):
    """What the members make of some rows before any noise."""

    shares: Tensor  # (member, branch, row)
    locs: Tensor  # (member, branch, output, row)
    scales: Tensor  # the same
    hidden: Tensor  # (member, unit, row)


def _zero_weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(NUM_MEMBERS, *shape, dtype=torch.float32))


class _Linear(nn.Module):
    def __init__(self, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        self.weight = _zero_weights(num_outputs, num_inputs)
        self.bias = _zero_weights(num_outputs, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, inputs)

    def randomize(self, gain: float, generator: torch.Generator) -> None:
        bound = gain / math.sqrt(self.weight.shape[2])
        for tensor in (self.weight, self.bias):
            tensor.uniform_(-bound, bound, generator=generator)


class Ensemble(nn.Module):
    """A draw is loc + scale·(head(hidden, z) + ε/2), on a branch that more noise picks.

    A network is continuous in z, so it would leave mass between modes. The choice of branch jumps.
    """

    probes: Tensor

    def __init__(self, num_inputs: int, num_numeric: int, num_outputs: int) -> None:
        super().__init__()
        self.num_outputs = num_outputs
        self.num_latent = min(num_outputs + 2, 16)
        self.noise_size = self.num_latent + num_outputs

        num_waves = min(_MOST_WAVES // max(num_numeric, 1), _WAVES_PER_COLUMN)
        self.frequencies = _zero_weights(num_numeric, num_waves, 1)
        self.phases = _zero_weights(num_numeric, num_waves, 1)
        widths = [num_inputs + num_numeric * num_waves, _WIDTH, _WIDTH]
        self.encoder = nn.ModuleList(_Linear(width, _WIDTH) for width in widths)

        head_width = max(8, 2 * self.num_latent)
        num_locs = num_outputs * (1 + NUM_BRANCHES)  # a common part, and each branch's own
        self._sizes = [NUM_BRANCHES, num_locs, num_locs, head_width]  # logits, locs, scales, hidden
        self.readout = _Linear(_WIDTH, sum(self._sizes))
        self.skip = _Linear(num_inputs, num_outputs)
        self.join = _Linear(self.num_latent, head_width)
        self.head = _Linear(head_width, num_outputs)
        probes = torch.zeros(self.noise_size, _NUM_PROBES, 1, dtype=torch.float32)
        self.register_buffer("probes", probes)

    @torch.no_grad()
    def randomize(self, starts: Tensor, logits: Tensor, generator: torch.Generator) -> None:
        """The branches begin at ``starts`` (branch, output), with ``logits`` (branch,)."""
        self.frequencies.normal_(0, _FREQUENCY, generator=generator)
        self.phases.uniform_(0, 2 * math.pi, generator=generator)
        for layer in self.encoder:
            cast(_Linear, layer).randomize(1, generator)
        self.readout.randomize(0.3, generator)
        self.join.randomize(2, generator)
        self.head.randomize(0.5, generator)

        logit_biases, loc_biases, _, _ = self.readout.bias.split(self._sizes, 1)
        logit_biases += logits[:, None]
        _, branch_locs = self._common_and_by_branch(loc_biases)
        branch_locs += starts[..., None]

        half = self.probes[:, ::2].normal_(generator=generator)
        self.probes[:, 1::2] = -half

    def forward(self, inputs: Tensor) -> Encoded:
        """Of inputs (member, feature, row), whose numeric columns come first."""
        numeric = inputs[:, : self.frequencies.shape[1], None]
        waves = torch.addcmul(self.phases, self.frequencies, numeric).cos()
        hidden = torch.cat([inputs, waves.flatten(1, 2)], 1)
        for layer in self.encoder:
            hidden = silu(layer(hidden))
        logits, locs, scales, hidden = self.readout(hidden).split(self._sizes, 1)
        locs = torch.add(*self._common_and_by_branch(locs))
        scales = torch.add(*self._common_and_by_branch(scales))
        shares = logits.softmax(1)
        trend = self.skip(inputs)[:, None]
        return Encoded(shares, locs + trend, softplus(scales), hidden)

    def _common_and_by_branch(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Views (member, 1, output, row) and (member, branch, output, row)."""
        by_output = values.unflatten(1, (-1, self.num_outputs))
        return by_output.split([1, NUM_BRANCHES], 1)

    def deviations(self, hidden: Tensor, noise: Tensor) -> Tensor:
        """(member, draw, output, row), from noise (noise_size, draw, row or 1)."""
        latent, direct = noise.split([self.num_latent, self.num_outputs])
        latent = latent.flatten(1).expand(NUM_MEMBERS, -1, -1)
        joined = self.join(latent).unflatten(2, noise.shape[1:])
        units = silu(joined + hidden[:, :, None])
        shaped = self.head(units.flatten(2)).unflatten(2, units.shape[2:])
        return shaped.add(direct, alpha=0.5).transpose(1, 2)

    def draw(self, encoded: Encoded, noise: Tensor) -> Tensor:
        """(member, draw, output, row), from standard normal noise (1 + noise_size, draw, row)."""
        uniform = torch.special.ndtr(noise[0])
        thresholds = encoded.shares.cumsum(1)[:, :-1, None]
        branches = (thresholds < uniform).sum(1)
        branches = branches[:, :, None].expand(-1, -1, self.num_outputs, -1)
        locs = encoded.locs.gather(1, branches)
        scales = encoded.scales.gather(1, branches)
        return locs + scales * self.deviations(encoded.hidden, noise[1:])

    def means(self, encoded: Encoded) -> Tensor:
        """(member, 1, output, row)."""
        shift = self.deviations(encoded.hidden, self.probes).mean(1, keepdim=True)
        branch_means = encoded.locs + encoded.scales * shift
        return (encoded.shares[:, :, None] * branch_means).sum(1, keepdim=True)
