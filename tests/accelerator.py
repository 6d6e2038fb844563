"""A pretend accelerator, for machines that have none.

Its tensors claim to be on the meta device, and hold their values on the CPU. Like a GPU's, they
refuse NumPy, and any operation that mixes them with CPU tensors other than scalars and indices.
Like Apple's, it has no float64.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        layout = {
            "strides": held.stride(),
            "storage_offset": held.storage_offset(),
            "dtype": held.dtype,
        }
        remote = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        remote.held = held
        return remote

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})

    def numpy(self, force=False):
        if not force:
            raise TypeError("Move the tensor to the CPU first.")
        return self.held.numpy(force=True)

    def tolist(self):
        return self.held.tolist()


def run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_remote = any(isinstance(tensor, Remote) for tensor in tensors)
    target = kwargs.get("device")
    if not has_remote and (target != DEVICE or any(tensor.is_meta for tensor in tensors)):
        return operation(*args, **kwargs)
    if operation.overloadpacket in TAKE_CPU_INDICES:
        tensors = [args[0], *args[2:3]] if isinstance(args[0], Remote) else tensors
    if has_remote and operation.overloadpacket is not aten.copy_:
        local = [tensor for tensor in tensors if not isinstance(tensor, Remote) and tensor.dim()]
        assert not local, f"{operation} mixes devices"
    held_args, held_kwargs = tree_map_only(Remote, lambda remote: remote.held, (args, kwargs))
    result = operation(*held_args, **held_kwargs | ({"device": "cpu"} if target else {}))
    if target not in (None, DEVICE) or (
        operation.overloadpacket is aten.copy_ and not isinstance(args[0], Remote)
    ):
        return result
    return return_and_correct_aliasing(
        operation, args, kwargs, tree_map_only(torch.Tensor, Remote, result)
    )


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


class Literals(TorchFunctionMode):
    """These build their tensors below the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].held.new_tensor(*args[1:], **kwargs).to(DEVICE)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        return function(*args, **kwargs)


@contextmanager
def pretend_accelerator():
    with Literals(), Factories():
        yield DEVICE
