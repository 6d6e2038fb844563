"""``pyro-disco fit``: from folders of images and masks to a model file."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pyro_disco.cli.folders import list_images, pair_up
from pyro_disco.cli.process import plain_warnings, ranks_of_torchrun, tell
from pyro_disco.images.files import ImageFiles
from pyro_disco.images.layout import Layout
from pyro_disco.images.masks import read_mask
from pyro_disco.runtime.files import check_writable, is_same_file
from pyro_disco.segmentation.field import DiscoField
from pyro_disco.storage import save
from pyro_disco.trees.field import DecisionTreeField

_ESTIMATORS = {"disco-field": DiscoField, "trees": DecisionTreeField}


class _Objects(ImageFiles):
    """Masks in which every object becomes class 1."""

    def __init__(self, paths: Sequence[Path], layout: Layout, ignore_label: int) -> None:
        super().__init__(paths, layout)
        self._ignore_label = ignore_label

    def __getitem__(self, number: int) -> np.ndarray:
        mask = read_mask(self.names[number], super().__getitem__(number), self.layout.num_axes)
        if mask.is_jpeg:
            raise ValueError(f"{self.names[number]} is a JPEG, which blurs objects. Save a PNG.")
        return np.where(mask.values == self._ignore_label, self._ignore_label, mask.values != 0)


def run(options: argparse.Namespace) -> int:
    layout = Layout(3 if options.volumes else 2)
    with ranks_of_torchrun() as team, plain_warnings():
        pairs = _find_pairs(options, is_told=team.rank == 0)
        if len(pairs) < team.size:
            raise ValueError(f"{len(pairs)} files are too few for {team.size} ranks. Start fewer.")
        with team.failing_together():
            image_paths, mask_paths = zip(*team.own(pairs), strict=True)
            images = ImageFiles(image_paths, layout)
            masks = ImageFiles(mask_paths, layout)
            if options.objects:
                masks = _Objects(mask_paths, layout, options.ignore_label)
            _check_pages(images, masks)
        model = _ESTIMATORS[options.method](
            ignore_label=options.ignore_label,
            random_state=options.seed,
            spatial_dims=layout.num_axes,
            normalize=options.normalize,
        )
        model.fit(images, masks, distributed=team.size > 1)
        if team.rank == 0:
            save(model, options.output)
            print(f"Learned the classes {model.classes_.tolist()} from {len(pairs)} files.")
            print(f"The model is in {options.output}.\n\n{model.validation_}")
    return 0


def _find_pairs(options: argparse.Namespace, is_told: bool) -> list[tuple[Path, Path]]:
    images = list_images(options.images)
    masks = list_images(options.masks)
    check_writable(options.output)
    if any(is_same_file(options.output, path) for path in images + masks):
        raise ValueError(f"{options.output} is one of the inputs. Name another file for the model.")
    if options.images.is_file() and options.masks.is_file():
        return [(options.images, options.masks)]
    pairs, unpaired = pair_up(images, masks)
    if not pairs:
        raise ValueError(
            f"No image has a mask of its name, among files such as {images[0].name} and "
            f"{masks[0].name}. Name them as in cell7.tif and cell7_mask.png."
        )
    if unpaired and is_told:
        tell("These files have no partner, and are left out:")
        tell("\n".join(f"  {path}" for path in unpaired))
    return pairs


def _check_pages(images: ImageFiles, masks: ImageFiles) -> None:
    for (image, count), (mask, own) in zip(
        images.counts.items(), masks.counts.items(), strict=True
    ):
        if count != own:
            raise ValueError(
                f"{image} holds {count} images, but {mask} holds {own}. Give each page a mask; if "
                "the pages are channels, save them as such, as ImageJ's hyperstacks do."
            )
