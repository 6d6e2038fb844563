"""For each of torch's operations, which entries of its inputs can reach each one of its output.

A rule may name too many, which only costs time. An operation without one joins all its inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.mcmc.tracing.unions import Unions


@dataclass(frozen=True)
class Call:
    operation: Any
    arguments: dict[str, Any]  # by name, in order, with the defaults
    inputs: list[Tensor]
    shape: tuple[int, ...]  # of the output
    sets_of: Callable[[Tensor], np.ndarray]
    unions: Unions

    @property
    def name(self) -> str:
        return self.operation.overloadpacket.__name__.strip("_")

    @property
    def first(self) -> Tensor:
        return self.inputs[0]


Rule = Callable[[Call], np.ndarray | None]  # None leaves it to the default
_RULES: dict[str, Rule] = {}


def sets_of_output(call: Call) -> np.ndarray:
    rule = _pointwise if torch.Tag.pointwise in call.operation.tags else _RULES.get(call.name)
    sets = rule(call) if rule else None
    return of_all_inputs(call) if sets is None else sets


def of_all_inputs(call: Call) -> np.ndarray:
    return call.unions.of_all(*map(call.sets_of, call.inputs))


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_rule("empty_like zeros_like ones_like full_like rand_like randn_like")
@_rule("new_empty new_zeros new_ones new_full new_empty_strided")
def _only_a_shape(call: Call) -> np.ndarray:
    return np.zeros((), np.int64)


@_rule("to_copy copy clone fill zero where masked_fill eq ne lt le gt ge floor_divide floor ceil")
@_rule("round abs softplus log_sigmoid_forward relu gelu elu leaky_relu hardtanh threshold")
@_rule("special_ndtr special_log_ndtr special_xlog1py complex polar")
def _pointwise(call: Call) -> np.ndarray:
    return call.unions.of(*map(call.sets_of, call.inputs))


@_rule("binary_cross_entropy binary_cross_entropy_with_logits mse_loss huber_loss smooth_l1_loss")
def _loss(call: Call) -> np.ndarray | None:
    return None if call.arguments["reduction"] else _pointwise(call)


@_rule("sum nansum mean prod amax amin max min argmax argmin any all var std var_mean std_mean")
@_rule("logsumexp linalg_vector_norm median nanmedian kthvalue mode count_nonzero aminmax")
@_rule("softmax log_softmax sort topk cumsum cumprod cummax cummin logcumsumexp")
@_rule("fft_r2c fft_c2r fft_c2c")
def _along_axes(call: Call) -> np.ndarray | None:
    axes = call.arguments.get("dim")
    if axes is None or axes == [] or len(call.inputs) > 1:
        return None
    sets = call.unions.along(call.sets_of(call.first), np.atleast_1d(axes).tolist())
    return sets if sets.ndim == len(call.shape) else sets.reshape(call.shape)


@_rule("isin bucketize")
def _looked_up(call: Call) -> np.ndarray | None:
    values, table = call.inputs[0], call.inputs[-1]
    if len(call.inputs) != 2:
        return None
    return call.unions.of(call.sets_of(values), call.unions.of_all(call.sets_of(table)))


@_rule("searchsorted")
def _searched(call: Call) -> np.ndarray | None:
    if len(call.inputs) != 2:
        return None
    sequence, values = map(call.sets_of, call.inputs)
    return call.unions.of(call.unions.along(sequence, [-1]), values)


@_rule("cat stack flip roll rot90 repeat tril triu diag_embed pixel_shuffle pixel_unshuffle")
@_rule("constant_pad_nd im2col masked_select slice_scatter select_scatter")
@_rule(" ".join(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)))
@_rule(" ".join(f"upsample_nearest{kind}{n}d" for kind in ("", "_exact") for n in (1, 2, 3)))
def _moved(call: Call) -> np.ndarray | None:
    """The operation itself moves the sets' numbers."""

    def numbers(tensor: Tensor) -> Tensor:
        return torch.from_numpy(call.sets_of(tensor).astype(float))

    arguments = dict(call.arguments)
    if "mask" in arguments:
        if call.sets_of(arguments["mask"]).any():
            return None
        arguments["mask"] = arguments["mask"].cpu()
    for name in arguments.keys() & {"self", "input", "src"}:
        arguments[name] = numbers(arguments[name])
    if "tensors" in arguments:
        arguments["tensors"] = list(map(numbers, arguments["tensors"]))
    if "value" in arguments:
        arguments["value"] = 0
    return call.operation(*arguments.values()).long().numpy()


# Indices that follow the latent may pick anything along their axis.


def _take(call: Call, source: Tensor, axis: int, index: Tensor) -> tuple[np.ndarray, Tensor]:
    """The source's sets and the index, such that the index need not be known."""
    sets = call.sets_of(source)
    if not call.sets_of(index).any():
        return sets, index.cpu()
    joined = np.broadcast_to(call.unions.along(sets, [axis]), sets.shape)
    return joined, torch.zeros(index.shape, dtype=torch.long, device="cpu")


@_rule("gather")
def _gather(call: Call) -> np.ndarray:
    axis, index = call.arguments["dim"], call.arguments["index"]
    sets, known = _take(call, call.first, axis, index)
    picked = torch.from_numpy(sets.copy()).gather(axis, known).numpy()
    return call.unions.of(picked, call.sets_of(index))


@_rule("index_select embedding")
def _select(call: Call) -> np.ndarray | None:
    source, index = call.inputs
    if not source.dim():
        return None
    axis = call.arguments.get("dim", 0) % source.dim()
    sets, known = _take(call, source, axis, index)
    of_index = call.sets_of(index)[(..., *[None] * (source.dim() - 1 - axis))]
    picked = sets.take(known.numpy(), axis)
    return call.unions.of(picked, of_index).reshape(call.shape)


def _places(call: Call) -> tuple[np.ndarray, np.ndarray, list[int]] | None:
    """The flat places that a tuple of indices picks, their own sets, and the axes in doubt."""
    places = torch.arange(call.first.numel(), device="cpu").view(call.first.shape)
    known: list[Any] = []
    doubtful = []
    of_indices = []
    axes: list[int] = []
    for index in call.arguments["indices"]:
        if index is None:
            known.append(slice(None))
            continue
        sets = call.sets_of(index)
        if index.dtype in (torch.bool, torch.uint8):
            if sets.any():
                return None
            parts = list(index.cpu().nonzero(as_tuple=True))
        elif sets.any():
            doubtful.append(len(known))
            of_indices.append(sets)
            parts = [torch.zeros(index.shape, dtype=torch.long, device="cpu")]
        else:
            parts = [index.cpu()]
        axes += range(len(known), len(known) + len(parts))
        known += parts
    picked = places.numpy()[tuple(one.numpy() if torch.is_tensor(one) else one for one in known)]
    # The indices' axes come where they stood if they are neighbours, and else first.
    num_own = max(known[axis].dim() for axis in axes)
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    own = call.unions.of(np.zeros((), np.int64), *of_indices)
    return picked, own[(..., *[None] * (picked.ndim - first - num_own))], doubtful


@_rule("index unsafe_index")
def _index(call: Call) -> np.ndarray | None:
    if (found := _places(call)) is None:
        return None
    places, own, doubtful = found
    sets = call.sets_of(call.first)
    sets = np.broadcast_to(call.unions.along(sets, doubtful), sets.shape)
    return call.unions.of(np.asarray(sets.ravel()[places]), own)


@_rule("index_put index_put_impl")
def _index_put(call: Call) -> np.ndarray | None:
    indices, values = call.arguments["indices"], call.arguments["values"]
    sets = call.sets_of(call.first)
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1:
        mask = call.sets_of(indices[0])[(..., *[None] * (sets.ndim - indices[0].dim()))]
        return call.unions.of(sets, mask, call.sets_of(values).reshape(()))
    if (found := _places(call)) is None:
        return None
    places, own, doubtful = found
    return _written(call, places, call.unions.of(own, call.sets_of(values)), doubtful)


@_rule("scatter scatter_add scatter_reduce index_add index_copy index_reduce")
def _scatter(call: Call) -> np.ndarray | None:
    if not call.first.dim():
        return None
    axis, index = call.arguments["dim"] % call.first.dim(), call.arguments["index"]
    own = call.sets_of(index)
    known = index.cpu() * (not own.any())
    places = torch.arange(call.first.numel(), device="cpu").view(call.first.shape)
    if call.name.startswith("index"):
        places = places.index_select(axis, known)
        own = own[(..., *[None] * (places.dim() - 1 - axis))]
    else:
        places = places.gather(axis, known)
    written = own
    if isinstance(source := call.arguments.get("src", call.arguments.get("source")), Tensor):
        part = call.sets_of(source)[tuple(map(slice, places.shape[: source.dim()]))]
        written = call.unions.of(own, np.asarray(part))
    return _written(call, places.numpy(), written, [axis] if own.any() else [])


def _written(call: Call, places: np.ndarray, sets: np.ndarray, doubtful: list[int]) -> np.ndarray:
    arrived = call.unions.gathered(places, sets, call.first.numel()).reshape(call.shape)
    return call.unions.of(call.sets_of(call.first), call.unions.along(arrived, doubtful))


@_rule("bincount")
def _bincount(call: Call) -> np.ndarray | None:
    if call.sets_of(call.first).any():
        return None
    bins = call.first.numpy(force=True)
    return call.unions.gathered(bins, call.sets_of(call.inputs[1]), call.shape[0])


# Windows


def _windows(call: Call, sets: np.ndarray, taps: list[np.ndarray]) -> np.ndarray:
    """For each of the last axes, ``taps`` (output, tap) are places along it, or outside it."""
    for axis, places in enumerate(taps, sets.ndim - len(taps)):
        size = sets.shape[axis]
        padded = np.insert(sets, size, 0, axis)
        by_tap = padded.take(np.where((places >= 0) & (places < size), places, size), axis)
        sets = call.unions.along(by_tap, [axis + 1]).squeeze(axis + 1)
    return sets


def _sliding(call: Call, kernel: list[int], num_axes: int) -> list[np.ndarray]:
    options = call.arguments
    settings = kernel, options["stride"] or kernel, options["padding"], options.get("dilation", 1)
    by_axis = [np.broadcast_to(setting, num_axes) for setting in settings]
    return [
        np.arange(length)[:, None] * stride - padding + np.arange(size) * dilation
        for length, size, stride, padding, dilation in zip(
            call.shape[-num_axes:], *by_axis, strict=True
        )
    ]


@_rule("convolution")
def _convolution(call: Call) -> np.ndarray | None:
    image, weight, *bias = call.inputs
    if call.arguments["transposed"] or any(call.sets_of(part).any() for part in (weight, *bias)):
        return None
    sets = call.sets_of(image)
    groups = call.arguments["groups"]
    by_group = call.unions.along(sets.reshape(len(sets), groups, -1, *sets.shape[2:]), [2])[:, :, 0]
    taps = _sliding(call, list(weight.shape[2:]), weight.dim() - 2)
    return _windows(call, by_group, taps).repeat(len(weight) // groups, 1)


@_rule("avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices")
def _pool(call: Call) -> np.ndarray:
    taps = _sliding(call, call.arguments["kernel_size"], 3 if "3d" in call.name else 2)
    return _windows(call, call.sets_of(call.first), taps)


@_rule("adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_pool(call: Call) -> np.ndarray:
    taps = []
    for axis in range(-3 if "3d" in call.name else -2, 0):
        edges = np.arange(call.shape[axis] + 1) * call.first.shape[axis]
        starts, ends = edges[:-1] // call.shape[axis], -(-edges[1:] // call.shape[axis])
        places = starts[:, None] + np.arange((ends - starts).max())
        taps.append(np.where(places < ends[:, None], places, -1))
    return _windows(call, call.sets_of(call.first), taps)


@_rule("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
def _interpolate(call: Call) -> np.ndarray:
    """Wide enough for either way of aligning the corners."""
    taps = []
    for size, length in zip(call.first.shape[2:], call.shape[2:], strict=True):
        reach = 2 + ("cubic" in call.name) + size // length
        centres = ((np.arange(length) + 0.5) * size / length).astype(int)
        taps.append(centres[:, None] + np.arange(-reach, reach + 1))
    return _windows(call, call.sets_of(call.first), taps)


# Linear algebra


@_rule("mm bmm mv addmm baddbmm addmv sparse_addmm")
def _product(call: Call) -> np.ndarray:
    *added, left, right = call.inputs
    of_left, of_right = call.sets_of(left), call.sets_of(right)
    if right.dim() == 1:
        right, of_right = right[:, None], of_right[:, None]
    from_right = _through(call, left, not of_left.any(), of_right)
    from_left = _through(call, right.mT, not of_right.any(), of_left.swapaxes(-1, -2))
    sets = call.unions.of(from_right, from_left.swapaxes(-1, -2))
    sets = sets[:, 0] if len(call.shape) == 1 else sets
    return call.unions.of(sets, *map(call.sets_of, added))


def _through(call: Call, matrix: Tensor, is_constant: bool, sets: np.ndarray) -> np.ndarray:
    """What ``matrix @ other`` gets from the other's sets. A constant's zeros pass nothing."""
    joined = call.unions.along(sets, [-2])
    if not is_constant or matrix.dim() > 2 or joined.max(initial=0) <= call.unions.num_entries:
        return joined
    rows, columns = matrix.detach().cpu().to_sparse_coo().coalesce().indices().numpy()
    if 2 * len(rows) > matrix.shape.numel():
        return joined
    width = sets.shape[1]
    places = rows[:, None] * width + np.arange(width)
    return call.unions.gathered(places, sets[columns], len(matrix) * width).reshape(-1, width)


@_rule("linalg_solve_triangular")
def _solve(call: Call) -> np.ndarray:
    matrix, sides = map(call.sets_of, call.inputs)
    solved = call.unions.along(sides, [-2 if call.arguments["left"] else -1])
    return call.unions.of(call.unions.along(matrix, [-1, -2]), solved)


@_rule("linalg_cholesky_ex linalg_inv_ex linalg_slogdet linalg_det")
def _by_matrix(call: Call) -> np.ndarray:
    sets = call.unions.along(call.sets_of(call.first), [-1, -2])
    return sets.reshape(sets.shape[: len(call.shape)])
