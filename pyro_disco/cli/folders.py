"""Find the image files in a folder, and pair them with their masks by name."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

_TIFFS = (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk")
_PICTURES = (*_TIFFS, ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".pbm", ".pgm", ".ppm")
_SUFFIXES = (*_PICTURES, ".nii", ".nii.gz")
_OF_MASKS = "(cp_)?masks?|labels?|seg|(simple )?segmentation|annotations?|gt|manual"
_OF_IMAGES = "images?|img|raw|rgb|0000"  # nnU-Net numbers the channels
_OF_MAPS = f"{_OF_MASKS}|probabilities|probs?|predictions?|pred"  # of another tool


class Pairing(NamedTuple):
    pairs: list[tuple[Path, Path]]
    unpaired: list[Path]


class Listing(NamedTuple):
    images: list[Path]
    folders: list[Path]  # that were not looked into
    others: list[Path]  # files that are no images


def list_images(place: Path, enters: Callable[[Path], bool] = lambda folder: False) -> Listing:
    """The file itself, or those in the folder that are not hidden. Frame 2 precedes frame 10."""
    if place.is_file():
        return Listing([place], [], [])
    if not place.is_dir():
        raise ValueError(f"{place} does not exist. Name a folder of images, or one file.")
    listing = Listing([], [], [])
    folders = [place]
    seen = {place.resolve()}  # links may lead in a circle
    for folder in folders:
        for path in sorted(folder.iterdir(), key=_natural_order):
            if path.name.startswith("."):
                continue
            if not path.is_dir():
                (listing.images if is_image(path) else listing.others).append(path)
            elif enters(path) and path.resolve() not in seen:
                seen.add(path.resolve())
                folders.append(path)
            else:
                listing.folders.append(path)
    if not listing.images:
        within = " Name one of its sub-folders, or predict with --recursive." * bool(
            listing.folders
        )
        raise ValueError(f"{place} holds no file that ends in {', '.join(_SUFFIXES)}.{within}")
    return listing


def is_image(path: PurePath) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def name_within(place: Path, path: Path) -> str:
    """From the folder that the user named, as in "plate1/a.tif"."""
    return path.relative_to(place if place.is_dir() else place.parent).as_posix()


def stem_of(path: Path) -> str:
    return re.sub(r"\.(ome|nii)$", "", path.stem, flags=re.IGNORECASE)


def pair_up(images: Sequence[Path], masks: Sequence[Path], are_maps: bool = False) -> Pairing:
    """Names that are equal pair first, and then those that differ by a usual word."""
    if [path.resolve() for path in images] == [path.resolve() for path in masks]:  # one folder
        masks = [path for path in images if _without(_OF_MASKS)(path) != comparable(path)]
        images = [path for path in images if _without(_OF_MASKS)(path) == comparable(path)]
    mask_of: dict[Path, Path] = {}
    for image_key, mask_key in [
        (comparable, comparable),
        (comparable, _without(_OF_MASKS)),
        (_without(_OF_MAPS if are_maps else _OF_IMAGES), _without(_OF_MASKS)),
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


def masks_among(paths: Sequence[Path]) -> list[Path]:
    """Files that are named as the mask of an image beside them."""
    names = {(path.parent, comparable(path)) for path in paths}
    bare = _without(_OF_MASKS)
    return [
        path
        for path in paths
        if bare(path) != comparable(path) and (path.parent, bare(path)) in names
    ]


def comparable(path: Path) -> str:
    """The stem, whatever its case. macOS also writes accents in a form of its own."""
    name = unicodedata.normalize("NFC", path.stem).casefold()
    return re.sub(r"\.(ome|nii|gz|tiff?|png|jpe?g)(?![a-z0-9])", "", name)  # as in a.tif_mask.png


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
