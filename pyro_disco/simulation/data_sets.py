"""Read the data sets that a posterior is asked about."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.runtime.checks import check_finite
from pyro_disco.runtime.precision import as_exact_tensor
from pyro_disco.simulation.model.exchangeability import Group

Values = dict[str, Tensor]


class Layout(NamedTuple):
    """Of the simulated data."""

    shapes: dict[str, tuple[int, ...]]
    groups: dict[str, Group]  # by site
    min_rows: int | None

    def read(self, data: Any) -> tuple[Values, bool]:
        """Each site as (data set, *site), with NaN for gaps; and whether there is just one."""
        if isinstance(data, Sequence) and not isinstance(data, str) and data:
            sets = [self._read_one(self._sites_of(one)) for one in data]
            return {name: torch.stack([one[name] for one in sets]) for name in self.shapes}, False
        values = self._sites_of(data)
        if all(map(self._has_an_extra_axis, values, values.values())):
            if len({len(rows) for rows in values.values()}) > 1:
                raise ValueError("data has more sets at some sites than at others.")
            by_set = zip(*values.values(), strict=True)
            return self.read([dict(zip(values, rows, strict=True)) for rows in by_set])
        return {name: value[None] for name, value in self._read_one(values).items()}, True

    def _sites_of(self, data: Any) -> Values:
        if not isinstance(data, Mapping) or data.keys() != self.shapes.keys():
            found = list(data) if isinstance(data, Mapping) else f"a {type(data).__name__}"
            raise ValueError(f"data is {found}. Pass a dict of the sites {list(self.shapes)}.")
        return {
            name: as_exact_tensor(f"data[{name!r}]", data[name]).detach().cpu()
            for name in self.shapes
        }

    def _has_an_extra_axis(self, name: str, value: Tensor) -> bool:
        return len(_long(value.shape)) > len(_long(self.shapes[name])) and len(value) > 1

    def _read_one(self, data: Values) -> Values:
        values = {name: self._in_shape(name, value) for name, value in data.items()}
        for name, group in self.groups.items():
            what = f"data[{name!r}]"
            if self.min_rows is None:
                check_finite(what, data[name], "For gaps, fit with min_rows.")
                continue
            check_finite(
                what, data[name].nan_to_num(0, torch.inf, -torch.inf), "Write NaN for a gap."
            )
            rows = group.rows({site: values[site][None] for site in group.axes})[0]
            count = int((~rows.isnan()).any(1).sum())
            if count < min(self.min_rows, group.length):
                raise ValueError(
                    f"{what} has {count} rows, and min_rows is {self.min_rows}. Fit with fewer."
                )
        return values

    def _in_shape(self, name: str, value: Tensor) -> Tensor:
        shape, group = self.shapes[name], self.groups[name]
        if _long(value.shape) == _long(shape):
            return value.reshape(shape).double() if group.has_gaps else value.reshape(shape)
        axes = range(len(shape)) if group.axes[name] is None else [group.axes[name] or 0]
        for axis in axes if group.has_gaps and not group.width else ():
            length = value.numel() * shape[axis] // torch.Size(shape).numel()
            shorter = (*shape[:axis], length, *shape[axis + 1 :])
            if length < shape[axis] and _long(value.shape) == _long(shorter):
                rows = value.reshape(shorter).double().movedim(axis, -1)
                return pad(rows, (0, shape[axis] - length), value=torch.nan).movedim(-1, axis)
        fewer = "Write NaN for gaps" if self.min_rows else "For fewer rows, fit with min_rows"
        raise ValueError(
            f"data[{name!r}] has shape {tuple(value.shape)}, but the simulations had {shape}. "
            f"{fewer}; for more, simulate more."
        )


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
