"""A stand-in for one GPU. It computes on the CPU, and refuses what CUDA refuses.

A tensor is on it if its storage bears a mark, which views and parameters so share. It cannot show a GPU's
rounding, memory or speed, and reaches neither other threads nor child processes.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CPU, GPU, Generator = torch.device("cpu"), torch.device("cuda:0"), torch.Generator
PLAIN = {"__set__", "device", "_parse_to", "__len__", "dim", "size", "numel"}  # No rule bears on these.
# These take a second tensor from any device.
CROSSING = {"copy_", "view_as", "expand_as", "reshape_as", "new_tensor", "_has_compatible_shallow_copy_type"}
# These take no number from the CPU in place of a tensor.
JOINING = {"cat", "stack", "hstack", "vstack"}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "addmm", "addmm_", "linear"}


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def marked(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = True
    return result


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class GpuGenerator(Generator):
    """As CUDA's does, it draws other numbers from a seed than the CPU's."""

    device = GPU

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 0x5EED)


class Generators(type):
    def __call__(cls, device="cpu"):
        return GpuGenerator() if is_gpu(device) else Generator()


class Backward(TorchDispatchMode):
    """Marks gradients, and what hooks make of them. Autograd computes both out of the other mode's sight."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return marked(result) if any(map(on_gpu, tensors_in(args))) else result


class Rules(TorchFunctionMode):
    """`calls` counts the operations on the GPU."""

    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            name = function.__self__.__name__ if hasattr(function.__self__, "__name__") else ""
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            return answers[name] if name in answers and on_gpu(args[0]) else function(*args)
        if name in PLAIN:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args, kwargs)
        given = list(tensors_in(args[0]) if name in CROSSING else tensors_in(*args, *kwargs.values()))
        gpu = any(map(on_gpu, given))
        if name in ("tensor", "as_tensor", "asarray") and not isinstance(args[0], Tensor):
            gpu = False
        elif gpu:
            self._check(name, args, given)
        if kwargs.get("device") is not None and (asked := is_gpu(kwargs["device"])) | gpu:
            result, gpu = function(*args, **kwargs | {"device": CPU}).clone(), asked
        elif gpu and name in ("backward", "grad"):
            with Backward():
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if (random := kwargs.get("generator")) and is_gpu(random.device) != gpu:
            raise RuntimeError(f"{name}: expected a generator on the tensor's device, not on {random.device}")
        self.calls += gpu
        return marked(result) if gpu else result

    def _moved(self, name, args, kwargs):
        tensor, copy = args[0], kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            gpu, dtype, layout = name == "cuda", None, None
        elif len(args) > 1 and isinstance(args[1], Tensor):
            gpu, dtype, layout = on_gpu(args[1]), args[1].dtype, None
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
            gpu = on_gpu(tensor) if device is None else is_gpu(device)
        layout, copy = layout or torch.preserve_format, copy or gpu != on_gpu(tensor)
        result = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        return marked(result) if gpu else result

    def _check(self, name, args, given):
        """Of a call with a tensor on the GPU."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in PRODUCTS and not (given[0].is_floating_point() or given[0].is_complex()):
            raise RuntimeError(f"{name}: CUDA has no product of whole numbers")
        strays = any(not on_gpu(each) and (each.ndim or name in JOINING) for each in given)
        if name in ("__getitem__", "__setitem__"):
            if not on_gpu(args[0]) and any(map(on_gpu, tensors_in(args[1]))):
                raise RuntimeError("indices should be on the CPU, or on the device of the indexed tensor")
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            sliced = all(each is None or isinstance(each, int | slice | type(...)) for each in parts)
            mixed = not sliced and any(
                it.ndim and on_gpu(it) != on_gpu(args[0]) for it in tensors_in(args[2:])
            )
        else:
            in_place = name.endswith("_") and not name.endswith("__")
            mixed = strays or (in_place and not on_gpu(given[0]))
        if mixed:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, found cuda:0 and cpu")


@contextmanager
def stand_in():
    """Within it, PyTorch finds one GPU."""
    with (
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, device_count=lambda: 1, is_bf16_supported=lambda **_: True
        ),
        mock.patch.object(torch, "Generator", Generators("Generator", (), {})),
        Rules() as rules,
    ):
        yield rules
