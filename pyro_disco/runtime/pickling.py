"""A fitted model pickles as its stored form, so that its pickles name none of its classes."""

import copy
from importlib import import_module
from typing import Any, Self

from torch import nn


class PicklesAsStored:
    def _users_network(self) -> nn.Module | dict[str, nn.Module] | None:
        """What ``load`` would need as its ``network``."""
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_fitted = any(name.endswith("_") for name in vars(self))
        # That module knows the models, so it cannot be imported before them.
        stored = is_fitted and import_module("pyro_disco.pickles").reduce_model(self)
        return stored or super().__reduce_ex__(protocol)

    # Copies would go through the pickle too.

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
