"""Planes of a boosted stage's marginals, which later trees may test. They follow the image's."""

from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.planes import Bank

_FEW_LABELS = 16
_SHARE_OF_TESTS = 1.5  # where the image's planes have 1


def marginal_bank(features: FeatureTests, num_labels: int) -> Bank:
    return Bank(
        first_plane=features.num_planes,
        num_channels=num_labels,
        radii=(0, 1, 4) if num_labels <= _FEW_LABELS else (0, 2),
        max_offset=features.max_offset or 0,
        signs=(0, 0, -1),
        mixes_channels=True,
    )


def num_marginal_planes(features: FeatureTests, num_labels: int) -> int:
    bank = marginal_bank(features, num_labels)
    return bank.end - bank.first_plane


def banks_after_a_stage(features: FeatureTests, num_labels: int) -> list[tuple[Bank, float]]:
    return [*features.banks(), (marginal_bank(features, num_labels), _SHARE_OF_TESTS)]
