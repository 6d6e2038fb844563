"""Find the image files in a folder, and pair them with their masks by name."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pyro_disco.images.files import TIFF_SUFFIXES

_SUFFIXES = (*TIFF_SUFFIXES, ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".pgm", ".ppm")
_OF_MASKS = "(cp_)?masks?|labels?|seg|(simple )?segmentation|annotations?|gt|manual"
_OF_IMAGES = "images?|img|raw|rgb"


class Pairing(NamedTuple):
    pairs: list[tuple[Path, Path]]
    unpaired: list[Path]


def list_images(place: Path) -> list[Path]:
    """The file itself, or those in the folder. Frame 2 comes before frame 10."""
    if place.is_file():
        return [place]
    if not place.is_dir():
        raise ValueError(f"{place} does not exist. Name a folder of images, or one file.")
    files = [
        path
        for path in place.iterdir()
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    ]
    if not files:
        raise ValueError(f"{place} holds no image. It must end in one of {', '.join(_SUFFIXES)}.")
    return sorted(files, key=_natural_order)


def stem_of(path: Path) -> str:
    return re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)


def pair_up(images: Sequence[Path], masks: Sequence[Path]) -> Pairing:
    """Names that are equal pair first, and then those that differ by a usual word."""
    if [path.resolve() for path in images] == [path.resolve() for path in masks]:  # one folder
        masks = [path for path in images if _without(_OF_MASKS)(path) != comparable(path)]
        images = [path for path in images if path not in set(masks)]
    mask_of: dict[Path, Path] = {}
    for image_key, mask_key in [
        (comparable, comparable),
        (comparable, _without(_OF_MASKS)),
        (_without(_OF_IMAGES), _without(_OF_MASKS)),
    ]:
        taken = set(mask_of.values())
        free_images = _by_key([path for path in images if path not in mask_of], image_key)
        free_masks = _by_key([path for path in masks if path not in taken], mask_key)
        for key in free_images.keys() & free_masks.keys():
            files = free_images[key] + free_masks[key]
            if len(files) > 2:
                names = ", ".join(path.name for path in files)
                raise ValueError(f"It is not clear which of {names} go together. Rename some.")
            mask_of[files[0]] = files[1]
    paired = {*mask_of, *mask_of.values()}
    pairs = [(image, mask_of[image]) for image in images if image in mask_of]
    return Pairing(pairs, [path for path in (*images, *masks) if path not in paired])


def without_masks(paths: Sequence[Path]) -> list[Path]:
    """A folder may hold masks beside their images."""
    names = set(map(comparable, paths))
    bare = _without(_OF_MASKS)
    return [path for path in paths if bare(path) == comparable(path) or bare(path) not in names]


def comparable(path: Path) -> str:
    """The stem, whatever its case. macOS also writes accents in a form of its own."""
    name = unicodedata.normalize("NFC", path.stem).casefold()
    return re.sub(r"\.(ome|tiff?|png|jpe?g)(?![a-z0-9])", "", name)  # as in a.tif_mask.png


def _without(words: str) -> Callable[[Path], str]:
    pattern = rf"^({words})([-_. ]|(?=\d))|[-_. ]({words})$"
    return lambda path: re.sub(pattern, "", comparable(path))


def _by_key(paths: Sequence[Path], key: Callable[[Path], str]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    return groups


def _natural_order(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold()), path.name
