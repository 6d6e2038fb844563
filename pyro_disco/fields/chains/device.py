"""Chains that stay on the device of their unaries, as from a network on a GPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from pyro_disco.fields.chains.colouring import colour_variables
from pyro_disco.fields.chains.state import BaseChains
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.packing import check_limits, shifted_tables
from pyro_disco.fields.potentials import Potentials


class _Colour(NamedTuple):
    """Variables that share no factor. A *slot* is a factor of one, and picks a line of a table."""

    variables: Tensor  # (variable,)
    unary: Tensor  # (graph, variable, label)
    first_slots: Tensor  # (chain·graph·variable,) in the flattened slots of all chains and graphs
    first_lines: Tensor  # (graph, slot)
    neighbours: Tensor  # (slot, other member)
    strides: Tensor  # like the neighbours, and 0 where a factor has fewer


class DeviceChains(BaseChains):
    """One colour's variables are drawn at once, in all graphs and chains."""

    def __init__(self, potentials: Potentials, num_chains: int) -> None:
        check_limits(potentials)
        self.potentials = potentials
        self.num_chains = num_chains
        self._device = potentials.unary.device
        unary = _shifted_unary(potentials)
        lines, owners, first_lines, neighbours, strides = _list_slots(potentials)
        self._lines = lines.to(self._device)

        colours = torch.from_numpy(colour_variables(potentials))
        by_owner = owners.argsort(stable=True)
        copies = torch.arange(num_chains * potentials.num_graphs, device="cpu")[:, None]
        self._colours: list[_Colour] = []
        for colour in colours[colours >= 0].unique():
            variables = (colours == colour).nonzero()[:, 0]
            slots = by_owner[colours[owners[by_owner]] == colour]
            first_slots = copies * len(slots) + torch.searchsorted(owners[slots], variables)
            parts = first_slots.flatten(), first_lines[:, slots], neighbours[slots], strides[slots]
            on_device = [part.to(self._device) for part in parts]
            variables = variables.to(self._device)
            self._colours.append(_Colour(variables, unary[:, variables], *on_device))

    @property
    def labels(self) -> np.ndarray:
        return self._state.byte().cpu().numpy()

    @labels.setter
    def labels(self, labels: np.ndarray) -> None:
        self._state = torch.from_numpy(labels.astype(np.uint8)).to(self._device).long()

    def sweep(self, temperatures: np.ndarray) -> None:
        if temperatures.ndim == 3:
            by_chain = temperatures.transpose(0, 2, 1)
        else:
            by_chain = temperatures[:, None, None]
        on_device = torch.from_numpy(by_chain.astype(np.float32)).to(self._device)
        for temperature in on_device[..., None, None]:
            for colour in self._colours:
                self._draw(colour, temperature)

    def _draw(self, colour: _Colour, temperature: Tensor) -> None:
        offsets = (self._state[..., colour.neighbours] * colour.strides).sum(-1)
        lines = (colour.first_lines + offsets).flatten()
        energies = embedding_bag(lines, self._lines, colour.first_slots, mode="sum")
        energies = energies.view(self.num_chains, *colour.unary.shape) + colour.unary
        minus_gumbel = torch.empty_like(energies).exponential_().clamp_(min=1e-30).log_()
        energies.addcmul_(temperature, minus_gumbel)
        self._state[..., colour.variables] = energies.argmin(-1)

    def count_labels(self, num_sweeps: int) -> np.ndarray:
        counts = torch.zeros(self.potentials.unary.shape, dtype=torch.int32, device=self._device)
        ones = counts.new_ones(()).expand(*counts.shape[:2], self.num_chains)
        for _ in range(num_sweeps):
            self.sweep(np.ones(1))
            counts.scatter_add_(2, self._state.permute(1, 2, 0), ones)
        return counts.cpu().numpy()


def _shifted_unary(potentials: Potentials) -> Tensor:
    unary = potentials.unary.detach()
    shifted = unary - unary.amin(-1, keepdim=True)
    return shifted.float().masked_fill(unary >= FORBIDDEN, torch.inf)


def _list_slots(potentials: Potentials) -> tuple[Tensor, ...]:
    """On the CPU: the tables' lines, and each slot's variable, first line, neighbours, strides."""
    width = max((group.arity for group in potentials.factors), default=1) - 1
    parts = []
    num_lines = 0
    for group, array in zip(potentials.factors, potentials.table_arrays, strict=True):
        tables = torch.from_numpy(shifted_tables(array)).float()
        members = group.variables.long()
        index = group.index.long().expand(potentials.num_graphs, -1)
        padding = (0, width - (group.arity - 1))
        for position in range(group.arity):
            turned = tables.movedim(1 + position, -1)
            lines = pad(turned.flatten(0, -2), (0, potentials.max_labels - turned.shape[-1]))
            per_table, *strides = (turned.shape[axis:-1].numel() for axis in range(1, turned.dim()))
            first_lines = num_lines + per_table * index
            others = members[:, np.arange(group.arity) != position]
            neighbours = pad(others, padding)
            steps = pad(members.new_tensor(strides).expand_as(others), padding)
            parts.append((lines, members[:, position], first_lines.T, neighbours, steps))
            num_lines += len(lines)

    empty = torch.zeros(0, dtype=torch.long, device="cpu")
    nothing = (
        empty.float().view(0, potentials.max_labels),
        empty,
        empty.view(0, potentials.num_graphs),
        *[empty.view(0, width)] * 2,
    )
    lines, owners, first_lines, neighbours, steps = map(
        torch.cat, zip(*parts, nothing, strict=True)
    )
    return pad(lines, (0, 0, 0, 1)), owners, first_lines.T, neighbours, steps
