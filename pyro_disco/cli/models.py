"""Model files that a command reads or writes."""

from collections.abc import Sequence
from pathlib import Path

from pyro_disco.images.estimator import rename_channels
from pyro_disco.runtime.files import check_writable
from pyro_disco.segmentation.field import DiscoField
from pyro_disco.storage import is_model_file, load
from pyro_disco.trees.field import DecisionTreeField


def load_model(path: Path, channels: Sequence[str] | None) -> DiscoField | DecisionTreeField:
    model = load(path)
    if not isinstance(model, DiscoField | DecisionTreeField):
        raise ValueError(f"{path} labels no images. Make a model with pyro-disco fit.")
    if channels:
        rename_channels(model, channels)
    return model


def check_model_output(path: Path) -> None:
    check_writable(path)
    if path.exists() and path.stat().st_size and not is_model_file(path):
        raise ValueError(f"{path} exists, and is no model. Name another file, or delete it first.")
