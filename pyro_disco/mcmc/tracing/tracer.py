"""Follow a latent's entries through torch's operations.

Each number in memory has a shadow: the set of entries that it was computed from. Views share their
memory, and so their shadows. What Python or NumPy reads could reach anything that comes later.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_disco.mcmc.tracing.rules import Call, of_all_inputs, sets_of_output
from pyro_disco.mcmc.tracing.unions import Unions

# These read a tensor's values only to check them, or to choose between equal ways.
_LIBRARIES = ("pyro_disco.", "pyro.", "torch.distributions.")
_EXPORTS = {"numpy", "__array__", "__dlpack__", "tolist", "data_ptr", "__reduce_ex__"}
_SCALARS = {"item", "__bool__", "__int__", "__float__", "__index__"}
_LITERALS = {"tensor", "as_tensor", "asarray", "new_tensor"}  # they read lists below the dispatcher


class Tracer:
    def __init__(self, num_entries: int) -> None:
        self.unions = Unions(num_entries)
        self.escaped = np.zeros((), np.int64)  # the set that has left torch so far
        self.is_checking = False
        self.is_paused = False
        self._shadows: dict[int, tuple[Any, np.ndarray]] = {}  # with the storage, to keep its id

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), _Functions(self), _Operations(self):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def follows(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and id(tensor.untyped_storage()) in self._shadows

    def sets_of(self, tensor: Tensor) -> np.ndarray:
        if not self.follows(tensor):
            return np.broadcast_to(np.int64(0), tensor.shape)
        storage, shadow = self._shadows[id(tensor.untyped_storage())]
        if len(shadow) * tensor.element_size() != storage.nbytes():  # viewed as another type
            return np.broadcast_to(self.unions.of_all(shadow), tensor.shape)
        strides = [shadow.itemsize * stride for stride in tensor.stride()]
        return as_strided(shadow[int(tensor.storage_offset()) :], tensor.shape, strides)

    def assign(self, tensor: Tensor, sets: np.ndarray) -> None:
        if not tensor.numel() or not (sets.any() or self.follows(tensor)):
            return
        if tensor.layout != torch.strided:
            self.escape(sets)
            return
        storage = tensor.untyped_storage()
        if not self.follows(tensor):
            shadow = np.zeros(storage.nbytes() // tensor.element_size(), np.int64)
            self._shadows[id(storage)] = storage, shadow
        view = self.sets_of(tensor)
        if view.flags.writeable:
            view[...] = sets
        else:
            self.escape(sets)

    def escape(self, *sets: np.ndarray) -> None:
        self.escaped = self.unions.of_all(self.escaped, *sets)


class _Operations(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not self._tracer.is_paused:
            with self._tracer.paused():
                self._follow(operation, args, kwargs or {}, result)
        return result

    def _follow(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        tracer = self._tracer
        inputs = _tensors([*args, *kwargs.values()])
        if not any(map(tracer.follows, inputs)) or torch.Tag.inplace_view in operation.tags:
            return
        outputs = _tensors(result)
        schema = operation._schema
        arguments = {one.name: kwargs.get(one.name, one.default_value) for one in schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False))
        written = [one for one in schema.arguments if one.alias_info and one.alias_info.is_write]
        is_read = not (outputs or written) or _shape_follows(tracer, operation, arguments, inputs)
        if is_read and not tracer.is_checking:
            tracer.escape(*map(tracer.sets_of, inputs))
        if written:
            outputs = _tensors([arguments[one.name] for one in written])
        else:  # a view has its shadow already
            outputs = [tensor for tensor in outputs if not _shares_memory(tensor, inputs)]

        has_out = any(one.is_out for one in written)
        for tensor in filter(Tensor.numel, outputs):
            call = Call(operation, arguments, inputs, tensor.shape, tracer.sets_of, tracer.unions)
            tracer.assign(tensor, of_all_inputs(call) if has_out else sets_of_output(call))


def _shape_follows(tracer: Tracer, operation: Any, arguments: Any, inputs: list[Tensor]) -> bool:
    """Python can read a shape, as that of ``x[z == 1]``."""
    if torch.Tag.dynamic_output_shape not in operation.tags:
        return False
    if "indices" in arguments:
        inputs = [index for index in _tensors(arguments["indices"]) if index.dtype == torch.bool]
    elif "mask" in arguments or "weights" in arguments:
        inputs = [arguments.get("mask", inputs[0])]
    return any(tracer.sets_of(tensor).any() for tensor in inputs)


class _Functions(TorchFunctionMode):
    """For what the dispatcher does not see, or sees only after a label has become a number."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        name = getattr(function, "__name__", "")
        if tracer.is_paused:
            return function(*args, **kwargs)
        tracer.is_checking = sys._getframe(1).f_globals.get("__name__", "").startswith(_LIBRARIES)
        if name in _EXPORTS or (name in _SCALARS and not tracer.is_checking):
            tracer.escape(tracer.sets_of(args[0]))
        elif name in _LITERALS:
            lists = [part for part in (*args, *kwargs.values()) if isinstance(part, list | tuple)]
            tracer.escape(*map(tracer.sets_of, _tensors(lists)))
        elif name == "one_hot":
            count = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if count > 0:
                return (args[0][..., None] == torch.arange(count, device=args[0].device)).long()
        elif name == "__getitem__":
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            labels = [one for one in parts if isinstance(one, Tensor) and not one.dim()]
            if labels := [one for one in labels if one.dtype != torch.bool and tracer.follows(one)]:
                return self._pick(args[0], args[1], labels)
        return function(*args, **kwargs)

    def _pick(self, source: Tensor, index: Any, labels: list[Tensor]) -> Tensor:
        """As in ``means[z[i]]``, where torch makes a Python number of the label."""
        tracer = self._tracer
        others = [one for one in _tensors(index) if one.dim()]
        tracer.escape(*(tracer.sets_of(one) for one in others if one.dtype == torch.bool))
        with tracer.paused():
            picked = source[index].clone()
        sets = tracer.unions.of_all(*map(tracer.sets_of, [source, *labels, *others]))
        tracer.assign(picked, sets)
        return picked


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _shares_memory(tensor: Tensor, others: list[Tensor]) -> bool:
    strided = [other for other in others if other.layout == tensor.layout == torch.strided]
    return any(tensor.untyped_storage() is other.untyped_storage() for other in strided)
