"""The errors that images share: the fit's own bias, a group's, and those of unlike images.

A draw has one vector of normals for all images. Each shared error reads it along directions of its
own, which are all but orthogonal to the others'. So no call needs to know of another's groups.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtr

from pyro_disco.images.data.keys import NO_GROUP, key_of

SHIFTS = ("logits", "areas", "counts")
NUM_SHARED = 512  # normals in a draw
TOO_UNLIKE = 10.0
UNLIKE_REMEDY = (
    "Check its scale and the order of its channels. If those are right, label about five such "
    "images and use adapt()."
)
# The standard deviation of each logit's error at some unlikeness. Fitted to changed training images
# of public sets, and to those of another laboratory.
_WIDENING = ((1.0, 1.5, 4.0, TOO_UNLIKE), (0.0, 1.0, 1.5, 2.5))
_SHARED_OF_WIDENING = 0.7  # of its variance
_MODERATE = 1.0  # an offset of a logit


class Shift(NamedTuple):
    """A Student's t over (L,): ``centre``, plus standard errors times these matrices."""

    centre: np.ndarray
    of_fit: np.ndarray  # (L, L)
    of_group: np.ndarray  # (L, L)


@dataclass(frozen=True, eq=False)
class SharedErrors:
    seed: int
    degrees_of_freedom: float
    has_groups: bool
    # Of the logits, which every draw then has. A field's own sweeps take none.
    logits: Shift | None
    # Of the logarithm of a total: what the draws lack.
    areas: Shift | None
    counts: Shift


@dataclass(frozen=True)
class ImageErrors:
    """One image's part in them."""

    num_labels: int
    shared: SharedErrors | None = None
    group: int = NO_GROUP
    unlikeness: float = np.nan

    @property
    def is_too_unlike(self) -> bool:
        return self.unlikeness > TOO_UNLIKE

    @property
    def widening(self) -> float:
        return float(np.interp(np.nan_to_num(self.unlikeness), *_WIDENING))

    def normals(self, count: int) -> np.ndarray:
        """(count, NUM_SHARED): those of the model's first draws, in every call."""
        return _normals(self.shared.seed if self.shared else 0, count)

    def offsets(self, normals: np.ndarray, own: np.ndarray) -> np.ndarray:
        """(…, L) for the logits, from shared normals and the image's own (…, L)."""
        offsets = self._shifted(self.shared.logits if self.shared else None, "logits", normals)
        if own.shape[-1] > self.num_labels:  # the last is for the seams between objects
            offsets = np.append(offsets, 0 * offsets[..., :1], -1)
        if not self.widening:
            return offsets
        alike = normals[..., 1:] @ _directions(f"unlike {self.group}", own.shape[-1])
        mixed = np.sqrt(_SHARED_OF_WIDENING) * alike + np.sqrt(1 - _SHARED_OF_WIDENING) * own
        return offsets + self.widening * mixed

    def are_moderate(self, count: int) -> np.ndarray:
        """(count,): the draws to take a mean of. A few from the far tails would swamp it."""
        offsets = self.offsets(self.normals(count), np.zeros(self.num_labels))
        centre = self.shared.logits.centre if self.shared and self.shared.logits else 0
        reaches = abs(offsets - centre).max(1)
        return reaches <= max(_MODERATE, np.quantile(reaches, 0.25))

    def factors(self, quantity: str, count: int) -> np.ndarray:
        """(count, L) by which the image's areas or counts enter a total."""
        shift = None
        if self.shared:
            shift = self.shared.areas if quantity == "area" else self.shared.counts
        return np.exp(self._shifted(shift, quantity, self.normals(count)).clip(-10, 10))

    def _shifted(self, shift: Shift | None, name: str, normals: np.ndarray) -> np.ndarray:
        if shift is None or self.shared is None:
            return np.zeros((*normals.shape[:-1], self.num_labels))
        errors = self._along(normals, name) @ shift.of_fit
        if self.shared.has_groups:
            errors += self._along(normals, f"{name} {self.group}") @ shift.of_group
        freedom = self.shared.degrees_of_freedom
        tails = ndtr(normals[..., :1].clip(-6, 6).astype(float))
        return shift.centre + errors * np.sqrt(freedom / chdtri(freedom, tails))

    def _along(self, normals: np.ndarray, name: str) -> np.ndarray:
        return normals[..., 1:] @ _directions(name, self.num_labels)


@lru_cache(maxsize=2)
def _normals(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, NUM_SHARED), np.float32)


@lru_cache(maxsize=64)
def _directions(name: str, count: int) -> np.ndarray:
    """(NUM_SHARED − 1, count), orthonormal."""
    loose = np.random.default_rng(key_of(name)).standard_normal((NUM_SHARED - 1, count))
    axes, triangle = np.linalg.qr(loose)
    return (axes * np.sign(triangle.diagonal())).astype(np.float32)
