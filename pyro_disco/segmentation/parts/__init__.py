"""The parts of a DiscoField. Each turns an image into logits, and their sum is weighed."""

from typing import Any

from pyro_disco.moved_classes import finder_for
from pyro_disco.segmentation.parts.base import Part
from pyro_disco.segmentation.parts.format_3 import TrainedNetwork
from pyro_disco.segmentation.parts.heads import Heads
from pyro_disco.segmentation.parts.other_tool import OtherTool
from pyro_disco.segmentation.parts.probe import Probe
from pyro_disco.segmentation.parts.trees import BoostedTrees
from pyro_disco.segmentation.parts.users_network import UsersNetwork


def kinds_of_part(settings: dict[str, Any]) -> dict[str, type[Part]]:
    """In a stored model, by their names there and in ``parts_``."""
    if settings["has_users_network"]:
        return {"network": UsersNetwork}
    if "other_tool" in settings:
        return {"network": OtherTool}
    network = TrainedNetwork if "num_unets" in settings else Heads
    return {"network": network, "trees": BoostedTrees, "probe": Probe}


__getattr__ = finder_for(__name__)
