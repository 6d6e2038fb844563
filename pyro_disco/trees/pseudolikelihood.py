"""Fit the tables by maximum pseudolikelihood: the paper's objective (4), which is convex."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.fields.compiled.simd import width_of
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.packing import padded_size
from pyro_disco.ranks import ALONE, Team
from pyro_disco.threads import num_threads, stop_if_cancelled, thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import fill_lines, pseudolikelihood_pass
from pyro_disco.trees.forest import arity_of, subtree_sums
from pyro_disco.trees.unrolled import Tables, Unrolled, energies_of

_LANES_PER_CALL = 2**27
_TYPICAL_CURVATURE = 0.05  # of one term in one energy


class Terms:
    """The terms −ln p(yᵢ | y₋ᵢ) of a random share of the pixels.

    With the neighbours' labels known, each factor adds one line of its table to a pixel's energies. So this
    is a softmax regression, and each term is stored as its list of lines. Line 0 is all zeros.
    """

    def __init__(
        self,
        forests: Sequence[Forest],
        graphs: Sequence[Unrolled],
        share: float,
        rng: np.random.Generator,
        team: Team = ALONE,
    ) -> None:
        self.forests, self.num_labels, self.team = forests, graphs[0].base.shape[1], team
        self._padded = padded_size(self.num_labels)
        self._sizes = [len(f.tests) * self.num_labels ** (arity_of(f) - 1) for f in forests for _ in range(arity_of(f))]
        chosen = [graph.is_target & (rng.random(len(graph.labels)) < share) for graph in graphs]
        self.truths = np.concatenate([graph.labels[mask] for graph, mask in zip(graphs, chosen, strict=True)])
        base = np.concatenate([graph.base[mask] for graph, mask in zip(graphs, chosen, strict=True)])
        self.base = np.pad(base, ((0, 0), (0, self._padded - self.num_labels)))
        self.lines = np.zeros((len(self.truths), sum(f.offsets[..., 0].size for f in forests)), np.uint32)
        parts = np.split(self.lines, np.cumsum([mask.sum() for mask in chosen])[:-1])
        thread_map(lambda task: self._fill(*task), zip(graphs, chosen, parts, strict=True))

    def _fill(self, graph: Unrolled, chosen: np.ndarray, lines: np.ndarray) -> None:
        terms, num_filled = np.where(chosen, chosen.cumsum() - 1, -1), np.zeros(len(lines), np.uint32)
        first_lines = np.cumsum([1, *self._sizes])
        for members, leaves in zip(graph.members, graph.leaves, strict=True):
            fill_lines(members, leaves, graph.labels, self.num_labels, first_lines, terms, lines, num_filled)
            first_lines = first_lines[members.shape[1] :]

    def loss(self, weights: Tables) -> float:
        """The sum of this rank's terms. Its gradient flows back into ``weights``."""
        tables = energies_of(self.forests, weights).nodes
        turned = [t.movedim(axis, -1).reshape(-1, self.num_labels) for t in tables for axis in range(1, t.dim())]
        energies = pad(torch.cat(turned), (0, self._padded - self.num_labels, 1, 1))
        energies[-1, self.num_labels :] = FORBIDDEN
        values, trust = energies.detach().numpy(), weights.trust.item()

        def run(thread: int) -> tuple[float, float, np.ndarray]:
            gradient, sums, step = (
                np.zeros_like(values),
                np.zeros(2),
                1 + _LANES_PER_CALL // (self.lines.shape[1] * self._padded),
            )
            step = min(step, len(self.lines) // count + 1)
            for part in (slice(first, first + step) for first in range(thread * step, len(self.lines), count * step)):
                stop_if_cancelled()
                own = self.lines[part], self.base[part], trust, self.truths[part]
                sums += pseudolikelihood_pass(values, *own, width_of(self._padded), gradient)
            return float(sums[0]), float(sums[1]), gradient

        count = num_threads()
        shares = thread_map(run, range(count))
        loss, trust_slope, gradient = map(sum, zip(*shares, strict=True))
        torch.autograd.backward(
            [energies, weights.trust], [torch.from_numpy(gradient), torch.full_like(weights.trust, trust_slope)]
        )
        return loss

    @cached_property
    def curvatures(self) -> Tables:
        """A guess of the loss's curvature in each weight, from the number of terms that it enters."""
        counts = torch.from_numpy(np.bincount(self.lines.ravel(), minlength=1 + sum(self._sizes)))[1:].float()
        num_terms = torch.tensor(len(self.truths), dtype=torch.float32)
        self.team.sum_([counts, num_terms])
        parts, nodes = iter(counts.split(self._sizes)), []
        for forest in self.forests:
            shape = (len(forest.tests), *[self.num_labels] * (arity_of(forest) - 1))
            by_axis = [next(parts).reshape(shape).unsqueeze(1 + axis) for axis in range(arity_of(forest))]
            uses = subtree_sums(forest, sum(by_axis[1:], by_axis[0]))
            nodes.append(_TYPICAL_CURVATURE * uses.expand(-1, *[self.num_labels] * arity_of(forest)))
        return Tables(nodes, 1 + num_terms)


def fit_pseudolikelihood(terms: Terms, precisions: Tables, num_steps: int, start: Tables | None = None) -> Tables:
    """Minimise the terms plus Σ precision·w²/2 by L-BFGS, from ``start`` or zero."""
    # Scaling each weight by its curvature makes L-BFGS converge in tens of steps.
    priors = precisions.tensors()
    scales = [
        (curvature + prior).rsqrt().contiguous()
        for curvature, prior in zip(terms.curvatures.tensors(), priors, strict=True)
    ]
    firsts = start.tensors() if start else map(torch.zeros_like, scales)
    scaled = [(first / scale).requires_grad_() for first, scale in zip(firsts, scales, strict=True)]
    stiffnesses = [prior * scale**2 for prior, scale in zip(priors, scales, strict=True)]
    optimizer = torch.optim.LBFGS(scaled, max_iter=num_steps, history_size=6, line_search_fn="strong_wolfe")

    def unscaled() -> Tables:
        *nodes, trust = (scale * values for scale, values in zip(scales, scaled, strict=True))
        return Tables(nodes, trust)

    def objective() -> float:
        loss = summed_loss(terms, unscaled(), scaled)
        with torch.no_grad():
            for values, stiffness in zip(scaled, stiffnesses, strict=True):
                pull = stiffness * values
                values.grad = pull if values.grad is None else values.grad.add_(pull)
                loss += float(pull.flatten() @ values.flatten()) / 2
        return loss

    terms.team.minimize(optimizer.step, objective, scaled)
    with torch.no_grad():
        return unscaled()


def summed_loss(terms: Terms, weights: Tables, leaves: list[Tensor]) -> float:
    """The terms of all ranks. Their gradient replaces that of ``leaves``, from which the weights were made."""
    gradients = [torch.zeros_like(leaf) for leaf in leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        leaf.grad = gradient
    loss = torch.tensor(terms.loss(weights), dtype=torch.float64)
    terms.team.sum_([loss, *gradients])
    return float(loss)
