"""A frozen backbone of ``transformers``, which no other module imports."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from typing import Any, Self

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor, nn
from torch.nn.functional import interpolate

from pyro_disco.runtime.ranks import training_device

_NUM_STAGES = 4
_USUAL_PATCH = 16  # for a backbone whose stages differ in resolution
_SMALLEST_PATCH = 8
_SMALLEST_INPUT = 32  # pixels, which five halvings leave one of
_CPU = torch.device("cpu")
# These can make transformers fetch code or other weights.
_UNSAFE_KEYS = (
    "_",
    "auto_map",
    "attn_implementation",
    "experts_impl",
    "quantization",
    "backbone",
    "attribute_map",
    "fusion_config",
    "per_layer_config",
)


class Backbone:
    """It keeps its weights under the checkpoint's names, which later releases of ``transformers``
    still read when they have renamed their layers.
    """

    def __init__(self, name: str, config: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
        self.name = name
        self.config = {
            key: value for key, value in config.items() if not key.startswith(_UNSAFE_KEYS)
        }
        module, unused = _build(self.config, weights)
        self.weights = {key: array for key, array in weights.items() if key not in unused}
        patch = self.config.get("patch_size")
        self.patch = patch if isinstance(patch, int) and patch >= _SMALLEST_PATCH else _USUAL_PATCH
        self._modules = {_CPU: module.to(dtype=_number_type(_CPU))}
        blank = torch.zeros(3, 1, 1, dtype=torch.float32, device=_CPU)
        self.widths = [len(stage) for stage in self._stages(blank, (2, 3), _CPU)]

    @classmethod
    def of_checkpoint(
        cls, name: str, config: dict[str, Any], tensors: Mapping[str, Tensor]
    ) -> Self:
        """Matrices are rounded to float16, which halves the saved model."""
        weights = {
            key: (tensor.half() if tensor.dim() > 1 else tensor.float()).numpy()
            for key, tensor in tensors.items()
        }
        return cls(name, config, weights)

    def __call__(self, colours: Tensor, grid: tuple[int, ...]) -> Tensor:
        """(*grid, feature) on the CPU, from (3, H, W), resized so that a patch is a cell."""
        # A fork of a process that has used CUDA cannot. torch has no public way to ask.
        device = _CPU if torch.cuda._is_in_bad_fork() else training_device()
        return torch.cat(self._stages(colours, grid, device)).movedim(0, -1).cpu()

    def digest(self) -> str:
        return sha256(
            b"".join(array.tobytes() for _, array in sorted(self.weights.items()))
        ).hexdigest()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @torch.no_grad()
    def _stages(self, colours: Tensor, grid: tuple[int, ...], device: torch.device) -> list[Tensor]:
        if device not in self._modules:
            self._modules[device] = _build(self.config, self.weights)[0].to(device)
        size = [self.patch * max(count, -(-_SMALLEST_INPUT // self.patch)) for count in grid]
        pixels = interpolate(colours[None], size, mode="bicubic").to(device, _number_type(device))
        maps = [stage.float() for stage in self._modules[device](pixels).feature_maps]
        if not all(stage.isfinite().all() for stage in maps):
            raise ValueError(f"The encoder {self.name} gave NaN or infinity. Pass another one.")
        return [
            (stage if stage.shape[2:] == grid else interpolate(stage, grid, mode="area"))[0]
            for stage in maps
        ]


@cache
def _number_type(device: torch.device) -> torch.dtype:
    """A CPU with instructions for bfloat16 is three times as fast in it, and any other slower."""
    is_native = device.type == "cpu" and get_host_cpu_features().get("avx512bf16")
    return torch.bfloat16 if is_native else torch.float32


def _build(settings: dict[str, Any], weights: dict[str, np.ndarray]) -> tuple[nn.Module, set[str]]:
    """And the names of the weights that it has no use for.

    ``AutoBackbone`` would ask the hub about a folder too, and may turn to timm.
    """
    import transformers  # it takes seconds

    kind = settings.get("model_type")
    is_known = kind in transformers.CONFIG_MAPPING and kind != "timm_backbone"
    config_class = transformers.CONFIG_MAPPING[kind] if is_known else None
    if config_class is None or config_class not in transformers.MODEL_FOR_BACKBONE_MAPPING:
        raise ValueError(f"transformers has no backbone for models of the type {kind!r}")
    chosen = {"out_features": None, "out_indices": None, "reshape_hidden_states": True}
    config = config_class.from_dict(settings | chosen)
    depth = len(config.stage_names) - 1
    config.out_indices = sorted({-(-depth * n // _NUM_STAGES) for n in range(1, _NUM_STAGES + 1)})
    tensors = {key: torch.tensor(array, device="cpu").float() for key, array in weights.items()}
    # A stored scalar gains an axis. These count a batch norm's steps.
    tensors |= {key: tensors[key].sum() for key in tensors if key.endswith("num_batches_tracked")}
    with _quiet(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        module, found = transformers.MODEL_FOR_BACKBONE_MAPPING[config_class].from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",  # the fastest on a CPU, in small windows
            output_loading_info=True,
        )
    # A classifier's checkpoint lacks the norms that a backbone adds, and they start neutral.
    state = module.state_dict()
    if missing := sorted(key for key in found["missing_keys"] if "norms." not in key):
        raise ValueError(f"it lacks {len(missing)} of {len(state)} weights, such as {missing[0]}")
    return module.eval().requires_grad_(False), set(found["unexpected_keys"])


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(
        lambda bar, arguments, options: bar(*arguments, **options | {"disable": True})
    )
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
