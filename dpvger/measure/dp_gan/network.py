"""The generator network, which is all of a GAN that is released."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.release import Generator

MAX_WEIGHT = 1e6
SLOPE = 0.2
"""Of every leaky ReLU, in generators and critics."""


def layer_shapes(sizes: Sequence[int]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for depth, (inputs, outputs) in enumerate(pairwise(sizes)):
        shapes |= {f"weight{depth}": (outputs, inputs), f"bias{depth}": (outputs,)}
    return shapes


@dataclass(frozen=True)
class GeneratorNetwork:
    """Dense layers on a standard normal input. `output` is "sigmoid" or "linear", times `scale`."""

    arrays: dict[str, Tensor]
    output: str
    scale: float = 1.0

    @classmethod
    def fresh(cls, sizes: Sequence[int], output: str, scale: float, random: torch.Generator) -> Self:
        arrays = {}
        for name, shape in layer_shapes(sizes).items():
            start = torch.rand(shape, generator=random, device=random.device) * 2 - 1
            arrays[name] = start / math.sqrt(shape[-1])
        arrays[f"bias{len(sizes) - 2}"].fill_(-1.5 if output == "sigmoid" else 0)
        return cls(arrays, output, scale)

    @classmethod
    def of(cls, generator: Generator, device: torch.device) -> Self:
        """Takes a generator that passed `check`."""
        arrays = {
            name: torch.tensor(array).to(device, torch.float32) for name, array in generator.arrays.items()
        }
        return cls(arrays, str(generator.form["output"]))

    def copy(self) -> Self:
        return replace(self, arrays={name: array.detach().clone() for name, array in self.arrays.items()})

    def sample(self, size: int, random: torch.Generator) -> Tensor:
        hidden = torch.randn(size, self.arrays["weight0"].shape[1], generator=random, device=random.device)
        for depth in range(len(self.arrays) // 2):
            inputs = functional.leaky_relu(hidden, SLOPE) if depth else hidden
            hidden = functional.linear(inputs, self.arrays[f"weight{depth}"], self.arrays[f"bias{depth}"])
        return hidden.sigmoid() if self.output == "sigmoid" else hidden * self.scale

    def released(self, count: int) -> Generator:
        """Folds `scale` into the last layer. Even a GAN that diverged gives a release that is valid."""
        last, arrays = list(self.arrays)[-2:], {}
        for name, array in self.arrays.items():
            scaled = array.detach() * (self.scale if name in last else 1)
            arrays[name] = scaled.nan_to_num_(0).clamp_(-MAX_WEIGHT, MAX_WEIGHT).cpu().numpy()
        return Generator(count, arrays, {"output": self.output})
