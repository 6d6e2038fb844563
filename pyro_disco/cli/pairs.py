"""Find the images that have masks, and open both lazily."""

import argparse
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pyro_disco.cli.folders import list_images, pair_up
from pyro_disco.cli.models import check_model_output
from pyro_disco.cli.process import tell_of
from pyro_disco.images.io.files import open_all
from pyro_disco.images.io.image import Image, Layout
from pyro_disco.images.io.stacks import Entries
from pyro_disco.runtime.files import is_same_file


class _Pages:
    """A lazy sequence of all the images in some files. It keeps the last file that it read."""

    def __init__(self, counts: dict[Path, int], read: Callable[[Path], list[Any]]) -> None:
        self.places = [(path, page) for path, count in counts.items() for page in range(count)]
        self._read = lru_cache(maxsize=1)(read)
        names = [
            f"{path}, page {page + 1}," if counts[path] > 1 else str(path)
            for path, page in self.places
        ]
        self.entries = Entries(self, names, "list")

    def __getitem__(self, number: int) -> Any:
        path, page = self.places[number]
        return self._read(path)[page]


def find_pairs(
    options: argparse.Namespace, is_told: bool, are_maps: bool, recursive: bool = False
) -> list[tuple[Path, Path]]:
    roots = options.images, options.masks
    resolved = [root.resolve() for root in roots]
    listings = [
        list_images(root, lambda folder: recursive and folder.resolve() not in resolved)
        for root in roots
    ]
    images, masks = (listing.images for listing in listings)
    if any(is_same_file(options.output, path) for path in images + masks):
        raise ValueError(f"{options.output} is one of the inputs. Name another file for the model.")
    check_model_output(options.output)
    if options.images.is_file() and options.masks.is_file():
        return [(options.images, options.masks)]
    by_folder: dict[Path, tuple[list[Path], list[Path]]] = {}
    for side, (root, listing) in enumerate(zip(roots, listings, strict=True)):
        for path in listing.images:
            by_folder.setdefault(path.relative_to(root).parent, ([], []))[side].append(path)
    pairings = [pair_up(*sides, are_maps) for sides in by_folder.values()]
    pairs = [pair for pairing in pairings for pair in pairing.pairs]
    unpaired = [path for pairing in pairings for path in pairing.unpaired]
    if not pairs:
        raise ValueError(
            f"No image has a mask of its name, among files such as {images[0].name} and "
            f"{masks[0].name}. Name them as in cell7.tif and cell7_mask.png, and give the images "
            "first."
        )
    if is_told:
        tell_of(unpaired, "These files have no partner, and are left out:")
        rest = {path for listing in listings for path in listing.folders + listing.others}
        rest -= {options.images, options.masks, options.output}
        tell_of(sorted(rest), "These are no image files, and are left out:")
    return pairs


def open_pairs(mask_of: dict[Path, Path], layout: Layout) -> tuple[Entries, Entries, list[Path]]:
    """The pages of the images and of the masks, and each page's image file."""
    shapes = {}
    for image, mask in mask_of.items():
        pages = open_all(mask, layout)
        shapes[image] = (len(pages), *pages[0].pixels.shape[:-1])

    def read_images(path: Path) -> list[Image]:
        pages = open_all(path, layout._replace(label_shape=shapes[path]))
        if len(pages) != shapes[path][0]:
            raise ValueError(
                f"{path} holds {len(pages)} images, but {mask_of[path]} holds {shapes[path][0]}. "
                "Give each page a mask; if the pages are channels, save them as such, as ImageJ's "
                "hyperstacks do."
            )
        return pages

    images = _Pages({path: shape[0] for path, shape in shapes.items()}, read_images)
    masks = _Pages(
        {mask_of[path]: shape[0] for path, shape in shapes.items()},
        partial(open_all, layout=layout),
    )
    return images.entries, masks.entries, [path for path, _ in images.places]
