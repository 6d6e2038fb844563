"""``pyro-disco fit``: from folders of images and masks to a model file."""

import argparse
from collections.abc import Callable
from functools import partial

from pyro_disco.cli.folders import name_within
from pyro_disco.cli.models import check_model_output
from pyro_disco.cli.naming import FOLDERS, names_of
from pyro_disco.cli.pairs import find_pairs, open_pairs
from pyro_disco.cli.process import plain_warnings, ranks_of_torchrun
from pyro_disco.images.io.files import is_volume
from pyro_disco.images.io.image import Layout
from pyro_disco.segmentation.encoder.checkpoints import AUTO
from pyro_disco.segmentation.field import PROBABILITIES, DiscoField
from pyro_disco.storage import save
from pyro_disco.trees.field import DecisionTreeField


def run(options: argparse.Namespace) -> int:
    estimator = _estimator(options.method, options.encoder)
    with ranks_of_torchrun() as team, plain_warnings():
        recursive = options.recursive or options.groups == FOLDERS
        pairs = find_pairs(options, team.rank == 0, options.method == PROBABILITIES, recursive)
        layout = Layout(3 if options.volumes or is_volume(pairs[0][0]) else 2)
        name_of = {image: name_within(options.images, image) for image, _ in pairs}
        group_of = names_of("group", options.groups, name_of.values())
        if len(pairs) < team.size:
            raise ValueError(f"{len(pairs)} files are too few for {team.size} ranks. Start fewer.")
        with team.failing_together():
            own = dict(team.share_of(pairs))
            images, masks, files = open_pairs(own, layout)
        model = estimator(
            ignore_label=options.ignore_label,
            random_state=options.seed,
            spatial_dims=layout.num_axes,
            normalize=options.normalize,
            classes=options.classes,
            objects=options.objects,
        )
        groups = [group_of[name_of[file]] for file in files] if group_of else None
        model.fit(images, masks, groups=groups, spacing=options.spacing, distributed=team.size > 1)
        if team.rank == 0:
            check_model_output(options.output)
            save(model, options.output)
            print(f"Learned the classes {model.classes_.tolist()} from {len(pairs)} files.")
            if spacing := model._profile.grid.spacing:
                print(f"Images of another spacing than {spacing} will be resampled.")
            print(f"The model is in {options.output}.\n\n{model.validation_}")
    return 0


def _estimator(method: str, encoder: str) -> Callable[..., DiscoField | DecisionTreeField]:
    is_none = encoder.lower() == "none"
    if method == "disco-field":
        return partial(DiscoField, encoder=None if is_none else encoder)
    if encoder != AUTO and not is_none:
        raise ValueError(f"--method {method} takes no encoder. Leave out one of the two flags.")
    return partial(DiscoField, PROBABILITIES) if method == PROBABILITIES else DecisionTreeField
