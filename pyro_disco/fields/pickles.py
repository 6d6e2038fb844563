"""A pickle of a graph holds plain tensors, and whatever the user has added to it.

Pickles name :func:`restore_field`, so it keeps its place, its arguments and the keys that it reads.
"""

from typing import Any

import torch
from pyro.distributions import TorchDistribution

from pyro_disco.fields.contrastive import Contrastive
from pyro_disco.fields.factors import Factors
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.fields.tables import DenseTables, WeightedTables

# For each kind: its class, and the attribute that each stored key stands for.
_KINDS: dict[str, tuple[type, dict[str, str]]] = {
    "graph": (
        FactorGraph,
        {
            "unary": "_unary",
            "factors": "_factors",
            "label_counts": "_label_counts",
            "num_sweeps": "_num_sweeps",
            "has_warned": "_has_warned",
        },
    ),
    "factors": (Factors, {"variables": "variables", "tables": "tables", "index": "index"}),
    "dense tables": (DenseTables, {"energies": "energies"}),
    "weighted tables": (WeightedTables, {"base": "base", "choice": "choice", "weights": "weights"}),
    "pseudolikelihood": (Pseudolikelihood, {"graph": "graph"}),
    "contrastive": (Contrastive, {"graph": "graph", "num_sweeps": "num_sweeps"}),
}


def reduce_field(value: Any) -> tuple[Any, ...]:
    """The parts stay objects of their own, so that what they share is still shared afterwards."""
    kind = next(kind for kind, (cls, _) in _KINDS.items() if isinstance(value, cls))
    cls, attributes = _KINDS[kind]
    stored = {key: getattr(value, name) for key, name in attributes.items()}
    if isinstance(value, TorchDistribution):
        stored["shapes"] = tuple(value.batch_shape), tuple(value.event_shape)
    subclass = None if type(value) is cls else type(value)

    added = value.__getstate__()  # which a subclass may define, with its __setstate__
    if isinstance(added, dict):
        restored = vars(restore_field(kind, stored, None))
        added = {name: item for name, item in added.items() if name not in restored}
    return restore_field, (kind, stored, subclass), added if added or subclass else None


def restore_field(kind: str, stored: dict[str, Any], subclass: type | None) -> Any:
    cls, attributes = _KINDS[kind]
    value: Any = object.__new__(subclass or cls)
    vars(value).update({name: stored[key] for key, name in attributes.items()})
    if "shapes" in stored:
        batch_shape, event_shape = map(torch.Size, stored["shapes"])
        TorchDistribution.__init__(value, batch_shape, event_shape, validate_args=False)
    if isinstance(value, FactorGraph):
        value._plans = {}
    return value
