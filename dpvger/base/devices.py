"""Where tensor code runs, and how precisely."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from dpvger.base.machine import SPARE_THREADS
from dpvger.errors import InputError

CPU = torch.device("cpu")


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is a GPU if one works. A named GPU that does not is an error, never a silent fallback."""
    if name == "auto":
        return torch.device("cuda") if usable_gpus() else CPU
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device: {name!r} is not a device. Use auto, cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device: {device} is not supported. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: asks for {device}, but PyTorch finds no such GPU here. Use cpu or auto.")
    if device.type == "cuda" and not _works(device):
        raise InputError(
            f"device: asks for {device}, but PyTorch cannot use that GPU. Its driver may be too old for this "
            "build of PyTorch, or its memory full. Use cpu or auto."
        )
    return device


def usable_gpus() -> int:
    """PyTorch also counts GPUs that its build or their driver cannot run. The first stands for all."""
    return torch.cuda.device_count() if _works(torch.device("cuda")) else 0


def _works(gpu: torch.device) -> bool:
    try:
        return torch.cuda.is_available() and torch.ones(1, device=gpu).sum().item() == 1
    except (RuntimeError, AssertionError):  # The latter comes from a build without CUDA.
        return False


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """TF32 or half precision would understate norms, and let one record's rounding depend on the others.

    A host program may have switched them on, by PyTorch's older settings or its newer. It gets them back.
    """
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    operations += [backends.cudnn.conv, backends.cudnn.rnn] if device.type == "cuda" else []
    with ExitStack() as undo, torch.autocast(device.type, enabled=False):
        for operation in operations:
            undo.callback(_restore, operation, operation.fp32_precision)
        with suppress(RuntimeError):  # The older setting cannot be read once a newer one contradicts it.
            if (older := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        for operation in operations:
            operation.fp32_precision = "ieee"
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def _restore(operation: Any, precision: str) -> None:
    """An operation that took its precision from a wider setting goes on following it."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


@contextmanager
def on_spare_threads() -> Iterator[None]:
    """For tensors so large that threads pay even on a busy machine. A user's own number of threads stands."""
    before = torch.get_num_threads()
    torch.set_num_threads(int(os.environ.get(SPARE_THREADS) or before))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def bounded_time() -> Iterator[None]:
    """Subnormal numbers can make a product a hundred times slower. Only the calling thread can flush them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
