"""``pyro-disco fit``: from folders of images and masks to a model file."""

import argparse
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from pyro_disco.cli.folders import list_images, pair_up
from pyro_disco.cli.process import plain_warnings, ranks_of_torchrun, tell_of
from pyro_disco.images.io.files import open_all
from pyro_disco.images.io.image import Header, Image, Layout
from pyro_disco.images.io.masks import read_mask
from pyro_disco.images.io.stacks import Entries
from pyro_disco.runtime.files import check_writable, is_same_file
from pyro_disco.segmentation.encoder.checkpoints import AUTO
from pyro_disco.segmentation.field import DiscoField
from pyro_disco.storage import is_model_file, save
from pyro_disco.trees.field import DecisionTreeField


class _Pages:
    """A lazy sequence of all the images in some files. It keeps the last file that it read."""

    def __init__(self, counts: dict[Path, int], read: Callable[[Path], list[Any]]) -> None:
        self._places = [(path, page) for path, count in counts.items() for page in range(count)]
        self._read = lru_cache(maxsize=1)(read)
        names = [
            f"{path}, page {page + 1}," if counts[path] > 1 else str(path)
            for path, page in self._places
        ]
        self.entries = Entries(self, names, "list")

    def __getitem__(self, number: int) -> Any:
        path, page = self._places[number]
        return self._read(path)[page]


def run(options: argparse.Namespace) -> int:
    if options.objects and (options.classes or options.ignore_label in (0, 1)):
        raise ValueError("--objects makes the classes 0 and 1. Leave out the flag that differs.")
    estimator = _estimator(options.method, options.encoder)
    layout = Layout(3 if options.volumes else 2)
    with ranks_of_torchrun() as team, plain_warnings():
        pairs = _find_pairs(options, is_told=team.rank == 0)
        if len(pairs) < team.size:
            raise ValueError(f"{len(pairs)} files are too few for {team.size} ranks. Start fewer.")
        with team.failing_together():
            images, masks = _open_pairs(dict(team.share_of(pairs)), layout, options)
        model = estimator(
            ignore_label=options.ignore_label,
            random_state=options.seed,
            spatial_dims=layout.num_axes,
            normalize=options.normalize,
            classes=[0, 1] if options.objects else options.classes,
        )
        model.fit(images, masks, distributed=team.size > 1)
        if team.rank == 0:
            _check_output(options.output)
            save(model, options.output)
            print(f"Learned the classes {model.classes_.tolist()} from {len(pairs)} files.")
            print(f"The model is in {options.output}.\n\n{model.validation_}")
    return 0


def _estimator(method: str, encoder: str) -> Callable[..., DiscoField | DecisionTreeField]:
    is_none = encoder.lower() == "none"
    if method == "disco-field":
        return partial(DiscoField, encoder=None if is_none else encoder)
    if encoder != AUTO and not is_none:
        raise ValueError("--method trees takes no encoder. Leave out one of the two flags.")
    return DecisionTreeField


def _find_pairs(options: argparse.Namespace, is_told: bool) -> list[tuple[Path, Path]]:
    listings = list_images(options.images), list_images(options.masks)
    images, masks = (listing.images for listing in listings)
    if any(is_same_file(options.output, path) for path in images + masks):
        raise ValueError(f"{options.output} is one of the inputs. Name another file for the model.")
    _check_output(options.output)
    if options.images.is_file() and options.masks.is_file():
        return [(options.images, options.masks)]
    pairs, unpaired = pair_up(images, masks)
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


def _check_output(path: Path) -> None:
    check_writable(path)
    if path.exists() and path.stat().st_size and not is_model_file(path):
        raise ValueError(f"{path} exists, and is no model. Name another file, or delete it first.")


def _open_pairs(
    mask_of: dict[Path, Path], layout: Layout, options: argparse.Namespace
) -> tuple[Entries, Entries]:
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

    def read_masks(path: Path) -> list[Image]:
        pages = open_all(path, layout)
        if options.objects:
            return [_as_one_class(str(path), page, options.ignore_label) for page in pages]
        return pages

    images = _Pages({path: shape[0] for path, shape in shapes.items()}, read_images)
    masks = _Pages({mask_of[path]: shape[0] for path, shape in shapes.items()}, read_masks)
    return images.entries, masks.entries


def _as_one_class(name: str, image: Image, ignore_label: int) -> Image:
    """Every object becomes class 1."""
    mask = read_mask(name, image, image.pixels.ndim - 1, ignore_label)
    if mask.is_lossy:
        raise ValueError(f"{name} was compressed with loss, which blurs objects. Save a PNG.")
    values = mask.colours if mask.has_adaptive_palette else mask.values
    is_on_white = mask.is_colour and 0 not in values
    is_object = values != (0xFFFFFF if is_on_white else 0)
    labels = np.where(mask.values == ignore_label, ignore_label, is_object)
    return Image(labels[..., None], None, Header(orientation=image.header.orientation))
