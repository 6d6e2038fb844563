"""Models and graphs pickle as stored forms, so that their pickles name none of our classes."""

import copy
from importlib import import_module
from typing import Any, Self

from torch import nn


class PicklesAsStored:
    def _users_network(self) -> nn.Module | dict[str, nn.Module] | None:
        """What ``load`` would need as its ``network``."""
        return None

    def _split_for_pickle(self) -> tuple[Self, Any]:
        """A model that has a stored form, and what it lacks of this one, in none of our classes."""
        return self, None

    def _rejoin(self, rest: Any) -> None:
        """Take back the second part of ``_split_for_pickle``."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_fitted = any(name.endswith("_") for name in vars(self))
        # That module knows the models, so it cannot be imported before them.
        stored = is_fitted and import_module("pyro_disco.pickles").reduce_model(self)
        return stored or super().__reduce_ex__(protocol)

    # Copies would go through the pickle too.

    def __copy__(self) -> Self:
        return _shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class PicklesAsTensors:
    """A graph, or what it holds or gives."""

    def __reduce__(self) -> Any:
        return import_module("pyro_disco.fields.pickles").reduce_field(self)

    def __copy__(self) -> Self:
        """It shares the cached plans too, which the stored form leaves out."""
        return _shallow_copy(self)


def _shallow_copy(original: Any) -> Any:
    twin = object.__new__(type(original))
    vars(twin).update(vars(original))
    return twin
