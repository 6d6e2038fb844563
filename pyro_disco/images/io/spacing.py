"""How far apart an image's pixels are: as its file declares, or as the user says."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

# A number, or one for each axis, and perhaps a unit; or a list of those.
Spacings: TypeAlias = float | Sequence[Any] | np.ndarray | None

_METRES = {"pm": 1e-12, "Å": 1e-10, "nm": 1e-9, "µm": 1e-6, "mm": 1e-3, "cm": 1e-2, "m": 1.0}
_METRES |= {"km": 1e3, "ft": 0.3048}
_SPELLINGS = {
    "Å": "å angstrom",
    "nm": "nanometer nanometre",
    "µm": r"μm um micron micrometer micrometre \u00b5m",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "ft": "foot feet foot_us_survey",
}
_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
_UNITS |= {unit: unit for unit in _METRES}
_OF_SCREENS = (0.0254 / 72, 0.0254 / 96)  # in metres
_SAME = 0.02


class Spacing(NamedTuple):
    steps: tuple[float, ...]  # between neighbouring pixels, along each axis
    unit: str  # empty if the user named none

    @classmethod
    def declared(cls, steps: Sequence[float], units: Sequence[str]) -> Self | None:
        """Inches, and the 72 or 96 dpi of screens, say how to print an image."""
        known = [_unit_of(unit) for unit in units]
        if not all(known) or not all(0 < step < math.inf for step in steps):
            return None
        metres = [step * _METRES[unit] for step, unit in zip(steps, known, strict=True)]
        if np.isclose(metres[-1], _OF_SCREENS, rtol=1e-3, atol=0).any():
            return None
        return cls(tuple(_tidy(step / _METRES[known[-1]]) for step in metres), known[-1])

    def in_unit(self, unit: str) -> "Spacing":
        """Numbers without a unit are taken to be in the other side's."""
        factor = _METRES[self.unit] / _METRES[unit] if self.unit and unit else 1
        return Spacing(tuple(step * factor for step in self.steps), unit or self.unit)

    def is_close_to(self, other: "Spacing") -> bool:
        """Along the last axes, if one has fewer."""
        pairs = zip(self.in_unit(other.unit).steps[::-1], other.steps[::-1], strict=False)
        return all(math.isclose(*pair, rel_tol=_SAME) for pair in pairs)

    @property
    def pixel_size(self) -> float:
        return math.prod(self.steps)

    @property
    def unit_of_size(self) -> str:
        return self.unit and self.unit + "²³"[len(self.steps) - 2]

    def __str__(self) -> str:
        return f"{' × '.join(f'{step:.4g}' for step in self.steps)} {self.unit}".strip()


def read_spacings(value: Spacings, count: int, num_axes: int) -> list[Spacing | None]:
    """The ``spacing`` argument, for each image."""
    items = _as_python(value)
    kinds = list(map(type, items)) if isinstance(items, list) else []
    if kinds == [list, str]:
        items = [[*items[0], items[1]]] * count
    elif not {list, type(None)} & set(kinds):
        is_unclear = len(kinds) == count == num_axes and str not in kinds and len(set(items)) > 1
        if is_unclear and not isinstance(value, tuple):
            raise ValueError(
                f"spacing is {items}, which may be for each axis or for each image. Pass a tuple "
                "for the axes, or a list of tuples for the images."
            )
        items = [items] * count
    if len(items) != count:
        raise ValueError(f"spacing has {len(items)} entries for {count} images. Pass one for each.")
    return [None if item is None else _read_spacing(item, num_axes) for item in items]


def _read_spacing(item: Any, num_axes: int) -> Spacing:
    steps = list(item) if isinstance(item, list) else [item]
    name = steps.pop() if steps and isinstance(steps[-1], str) else ""
    are_steps = all(type(step) in (int, float) and 0 < step < math.inf for step in steps)
    if not are_steps or len(steps) not in (1, num_axes):
        raise ValueError(
            f"spacing is {item!r}. Pass one positive number, or one for each of the {num_axes} "
            'axes, and then perhaps a unit, as in (0.65, "µm"). If the images differ, pass a list '
            "of such tuples."
        )
    if name and not _unit_of(name):
        raise ValueError(f"spacing has the unit {name!r}. Use one of {', '.join(_METRES)}.")
    return Spacing(tuple(map(float, steps * (num_axes // len(steps)))), _unit_of(name))


def _as_python(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_as_python, value)) if isinstance(value, list | tuple) else value


def _unit_of(name: str) -> str:
    return _UNITS.get(name) or _UNITS.get(name.strip().lower().removesuffix("s"), "")


def _tidy(step: float) -> float:
    """Files store float32, or fractions."""
    return float(f"{step:.7g}")
