"""``pyro-disco adapt``: from a model and a few labelled images to a model for their batch."""

import argparse

from pyro_disco.cli.models import check_model_output, load_model
from pyro_disco.cli.pairs import find_pairs, open_pairs
from pyro_disco.cli.process import plain_warnings
from pyro_disco.images.io.image import Layout
from pyro_disco.runtime.files import is_same_file
from pyro_disco.segmentation.field import PROBABILITIES
from pyro_disco.storage import save


def run(options: argparse.Namespace) -> int:
    if is_same_file(options.output, options.model):
        raise ValueError(f"{options.output} is the model to adapt. Name another file for the new.")
    with plain_warnings():
        model = load_model(options.model, options.channels)
        are_maps = getattr(model, "network", None) == PROBABILITIES
        pairs = find_pairs(options, True, are_maps)
        layout = Layout(model._expectations().num_axes)
        images, masks, _ = open_pairs(dict(pairs), layout)
        adapted = model.adapt(images, masks, spacing=options.spacing)
        check_model_output(options.output)
        save(adapted, options.output)
    print(f"The model for images like these {len(pairs)} files is in {options.output}.\n")
    print(adapted.validation_)
    return 0
