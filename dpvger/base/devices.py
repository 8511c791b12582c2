"""Where tensor code runs."""

import torch

from dpvger.errors import InputError

CPU = torch.device("cpu")


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is a GPU if there is one. A GPU that is not there is an error, never a silent fallback."""
    if name == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else CPU
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device: {name!r} is not a device. Use auto, cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device: {device} is not supported. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: asks for {device}, but PyTorch finds no such GPU here. Use cpu or auto.")
    return device
