"""Find a backbone's configuration and weights, in a folder or on the Hugging Face hub."""

import json
import os
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from pyro_disco.runtime.checks import warn
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.encoder.backbone import Backbone

AUTO = "auto"
DEFAULT_NAME = "facebook/dinov2-small"
DEFAULT_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_FILES = ("config.json", "model.safetensors")
_PATIENCE = 6  # seconds, for the hub's first answer

EncoderName = str | os.PathLike[str] | None


def backbone_for_all_ranks(encoder: EncoderName) -> Backbone | None:
    """If one rank cannot get the default, none uses it."""
    team = current_team()
    with team.failing_together():
        backbone = find_backbone(encoder)
    if not all(team.gather(backbone is not None)):
        return None
    if backbone is not None and team.size > 1:
        team.require_same_settings("DiscoField", backbone.digest())
    return backbone


def find_backbone(encoder: EncoderName) -> Backbone | None:
    """Only the default may be missing."""
    if encoder is None:
        return None
    if encoder == AUTO:
        try:
            return _read(DEFAULT_NAME, _download(DEFAULT_NAME, DEFAULT_REVISION))
        except OSError as error:
            warn(
                f"The pretrained encoder {DEFAULT_NAME} could not be downloaded, so this field "
                "learns without it, and may be less accurate. Connect to the network once, or pass "
                f"encoder= a folder that holds it, or None. The cause: {error}"
            )
            return None
    name = os.fspath(encoder)
    folder = Path(name).expanduser()
    if folder.exists() or name != encoder or name.startswith((".", "~")) or folder.is_absolute():
        if missing := [file for file in _FILES if not (folder / file).is_file()]:
            raise FileNotFoundError(
                f"encoder is {name}, but there is no {folder / missing[0]}. Pass a folder that "
                "transformers' save_pretrained wrote, with its weights in one safetensors file."
            )
        return _read(name, [folder / file for file in _FILES])
    try:
        return _read(name, _download(name, None))
    except OSError as error:
        raise OSError(
            f"encoder is {name!r}, which is no folder, and its {' and '.join(_FILES)} could not be "
            f"downloaded. Check the name and the network, or pass None. The cause: {error}"
        ) from error


def _download(name: str, revision: str | None) -> list[Path]:
    """What is in the hub's cache needs no network."""
    import huggingface_hub as hub

    try:
        cached = [hub.try_to_load_from_cache(name, file, revision=revision) for file in _FILES]
        if all(isinstance(path, str) for path in cached):
            return [Path(str(path)) for path in cached]
        # A download would try again for minutes.
        hub.get_hf_file_metadata(
            hub.hf_hub_url(name, _FILES[0], revision=revision), timeout=_PATIENCE
        )
        return [Path(hub.hf_hub_download(name, file, revision=revision)) for file in _FILES]
    except Exception as error:  # their classes are those of whichever HTTP client the hub uses
        raise OSError(f"{type(error).__name__}: {error}") from error


def _read(name: str, paths: list[Path]) -> Backbone:
    return _read_once(name, *paths, tuple(path.stat().st_mtime_ns for path in paths))


@lru_cache(maxsize=1)
def _read_once(name: str, config: Path, weights: Path, times: object) -> Backbone:
    """Rounds of strokes ask again and again. ``times`` tell a file that has changed."""
    try:
        return Backbone.of_checkpoint(name, json.loads(config.read_bytes()), load_file(weights))
    except (SafetensorError, ValueError, RuntimeError, TypeError, LookupError) as error:
        raise ValueError(
            f"encoder {name}, in {config.parent}, cannot be used. Pass another backbone that "
            f"transformers.AutoBackbone knows, or None. The cause: {error}"
        ) from error
