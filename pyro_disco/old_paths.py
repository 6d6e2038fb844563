"""Where classes lived in earlier releases. Users' pickles and imports name those places."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

# Old module: {class: its module today}. An entry is never removed.
MOVED: dict[str, dict[str, str]] = {
    "fields.elimination_order": {"Plan": "fields.solvers.elimination_order"},
    "fields.exact": {"InfeasibleError": "fields.solvers.errors"},
    "images.labels": {"LabelCode": "images.io.labels"},
    "implicit.regression": {},
    "implicit.regression.columns": {"Columns": "regression.columns"},
    "implicit.regression.estimator": {"DiscoRegressor": "regression.estimator"},
    "implicit.regression.members": {
        "Encoded": "regression.members",
        "Members": "regression.members",
        "_Linear": "regression.members",
    },
    "implicit.regression.predictor": {"Predictor": "regression.predictor"},
    "implicit.regression.scaling": {
        "Scaling": "regression.scaling",
        "Inputs": "regression.scaling",
    },
    "implicit.regression.smoother": {"Smoother": "regression.smoother"},
    "trees.boosting": {"Ensemble": "trees.model.stages"},
    "trees.labels": {"LabelCode": "images.io.labels"},
    "trees.model": {"Structure": "trees.model.structure"},
    "trees.planes": {"Bank": "trees.features.planes"},
}

# These are modules today too, and set their own ``__getattr__`` to :func:`finder_for`.
_STILL_IN_USE = {"trees.model"}


def register() -> None:
    """Make the old modules importable. Nothing is loaded until a class is asked for."""
    for path in MOVED.keys() - _STILL_IN_USE:
        module = ModuleType(f"pyro_disco.{path}")
        vars(module)["__getattr__"] = finder_for(module.__name__)
        sys.modules[module.__name__] = module


def finder_for(module_name: str) -> Callable[[str], type]:
    homes = MOVED[module_name.removeprefix("pyro_disco.")]

    def find(name: str) -> type:
        if name not in homes:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(import_module(f"pyro_disco.{homes[name]}"), name)

    return find
