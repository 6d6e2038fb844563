"""The parts of a DiscoField. Each turns an image into logits, and their sum is weighed."""

from pyro_disco.moved_classes import finder_for
from pyro_disco.segmentation.parts.base import Part
from pyro_disco.segmentation.parts.network import TrainedNetwork
from pyro_disco.segmentation.parts.trees import BoostedTrees
from pyro_disco.segmentation.parts.users_network import UsersNetwork

# By their names in ``parts_`` and in files. They are fitted in this order.
PARTS: dict[str, type[Part]] = {"network": TrainedNetwork, "trees": BoostedTrees}
USERS_PARTS: dict[str, type[Part]] = {"network": UsersNetwork}

__getattr__ = finder_for(__name__)
