"""Fit the tables by maximum pseudolikelihood: the paper's objective (4), which is convex."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.runtime.ranks import current_team
from pyro_disco.runtime.simd import padded_size, width_of
from pyro_disco.runtime.threads import num_threads, stop_if_cancelled, thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import fill_lines, pseudolikelihood_pass
from pyro_disco.trees.model.forests import Tables, arity_of, energies_of, subtree_sums
from pyro_disco.trees.model.unrolling import Unrolled

_LANES_PER_CALL = 2**27
_TYPICAL_CURVATURE = 0.05  # of one term in one energy


class Terms:
    """The terms −ln p(yᵢ | y₋ᵢ) of a random share of the pixels.

    With the neighbours' labels known, each factor adds one line of its table to a pixel's
    energies. So this is a softmax regression, and each term is stored as its list of lines.
    Line 0 is all zeros.
    """

    def __init__(
        self,
        forests: Sequence[Forest],
        graphs: Sequence[Unrolled],
        share: float,
        rng: np.random.Generator,
    ) -> None:
        self.forests = forests
        self.num_labels = graphs[0].boosted.shape[1]
        self._padded = padded_size(self.num_labels)
        self._lines_by_member = [
            len(forest.tests) * self.num_labels ** (arity_of(forest) - 1)
            for forest in forests
            for _ in range(arity_of(forest))
        ]
        chosen = [graph.is_target & (rng.random(len(graph.labels)) < share) for graph in graphs]
        pairs = list(zip(graphs, chosen, strict=True))
        self.truths = np.concatenate([graph.labels[mask] for graph, mask in pairs])
        boosted = np.concatenate([graph.boosted[mask] for graph, mask in pairs])
        self.boosted = np.pad(boosted, ((0, 0), (0, self._padded - self.num_labels)))

        lines_per_term = sum(len(forest.roots) * arity_of(forest) for forest in forests)
        self.lines = np.zeros((len(self.truths), lines_per_term), np.uint32)
        ends = np.cumsum([mask.sum() for mask in chosen])
        parts = np.split(self.lines, ends[:-1])
        thread_map(lambda n: self._fill(graphs[n], chosen[n], parts[n]), range(len(graphs)))

    def loss(self, weights: Tables) -> float:
        """The sum of this rank's terms. Its gradient flows back into ``weights``."""
        energies = self._energies_of_lines(weights)
        values = energies.detach().numpy()
        trust = weights.trust.item()
        num_shares = num_threads()
        shares = thread_map(
            lambda share: self._pass_over(values, trust, share, num_shares), range(num_shares)
        )
        loss, trust_slope, gradient = map(sum, zip(*shares, strict=True))
        gradients = [torch.from_numpy(gradient), torch.full_like(weights.trust, trust_slope)]
        torch.autograd.backward([energies, weights.trust], gradients)
        return loss

    @cached_property
    def curvatures(self) -> Tables:
        """A guess of the loss's curvature in each weight, from how many terms it enters."""
        uses = np.bincount(self.lines.ravel(), minlength=1 + sum(self._lines_by_member))
        uses_of_lines = torch.from_numpy(uses)[1:].float()
        num_terms = torch.tensor(len(self.truths), dtype=torch.float32)
        current_team().sum_([uses_of_lines, num_terms])
        by_member = iter(uses_of_lines.split(self._lines_by_member))
        nodes = []
        for forest in self.forests:
            arity = arity_of(forest)
            shape = (len(forest.tests), *[self.num_labels] * (arity - 1))
            by_axis = [
                next(by_member).reshape(shape).unsqueeze(1 + member) for member in range(arity)
            ]
            uses_of_entries = subtree_sums(forest, sum(by_axis[1:], by_axis[0]))
            table_shape = [self.num_labels] * arity
            nodes.append(_TYPICAL_CURVATURE * uses_of_entries.expand(-1, *table_shape))
        return Tables(nodes, 1 + num_terms)

    def _fill(self, graph: Unrolled, is_chosen: np.ndarray, lines: np.ndarray) -> None:
        terms = np.where(is_chosen, is_chosen.cumsum() - 1, -1)
        num_filled = np.zeros(len(lines), np.uint32)
        firsts = np.cumsum([1, *self._lines_by_member])
        for members, leaves in zip(graph.members, graph.leaves, strict=True):
            fill_lines(
                members, leaves, graph.labels, self.num_labels, firsts, terms, lines, num_filled
            )
            firsts = firsts[members.shape[1] :]

    def _energies_of_lines(self, weights: Tables) -> Tensor:
        """(line, padded label). The last line forbids the padding."""
        lines = [
            tables.movedim(axis, -1).reshape(-1, self.num_labels)
            for tables in energies_of(self.forests, weights).nodes
            for axis in range(1, tables.dim())
        ]
        energies = pad(torch.cat(lines), (0, self._padded - self.num_labels, 1, 1))
        energies[-1, self.num_labels :] = FORBIDDEN
        return energies

    def _pass_over(
        self, energies: np.ndarray, trust: float, share: int, num_shares: int
    ) -> tuple[float, float, np.ndarray]:
        """One thread's share of the loss, of its slope in the trust, and of its gradient."""
        num_terms, lines_per_term = self.lines.shape
        step = 1 + min(_LANES_PER_CALL // (lines_per_term * self._padded), num_terms // num_shares)
        width = width_of(self._padded)
        gradient = np.zeros_like(energies)
        sums = np.zeros(2)
        for first in range(share * step, num_terms, num_shares * step):
            stop_if_cancelled()
            part = slice(first, first + step)
            terms = self.lines[part], self.boosted[part], trust, self.truths[part]
            sums += pseudolikelihood_pass(energies, *terms, width, gradient)
        return float(sums[0]), float(sums[1]), gradient


def fit_pseudolikelihood(
    terms: Terms, precisions: Tables, num_steps: int, start: Tables | None = None
) -> Tables:
    """Minimise the terms plus Σ precision·w²/2 by L-BFGS, from ``start`` or zero."""
    # Scaling each weight by its curvature makes L-BFGS converge in tens of steps.
    scales = []
    stiffnesses = []
    for curvature, precision in zip(terms.curvatures.tensors(), precisions.tensors(), strict=True):
        scales.append((curvature + precision).rsqrt().contiguous())
        stiffnesses.append(precision * scales[-1] ** 2)
    firsts = start.tensors() if start else map(torch.zeros_like, scales)
    scaled = [(first / scale).requires_grad_() for first, scale in zip(firsts, scales, strict=True)]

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

    optimizer = torch.optim.LBFGS(
        scaled, max_iter=num_steps, history_size=6, line_search_fn="strong_wolfe"
    )
    current_team().minimize(optimizer.step, objective, scaled)
    with torch.no_grad():
        return unscaled()


def summed_loss(terms: Terms, weights: Tables, leaves: list[Tensor]) -> float:
    """The terms of all ranks. Their gradient replaces that of the ``leaves`` of the weights."""
    gradients = [torch.zeros_like(leaf) for leaf in leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        leaf.grad = gradient
    loss = torch.tensor(terms.loss(weights), dtype=torch.float64)
    current_team().sum_([loss, *gradients])
    return float(loss)
