"""Brings each image to a standard size, place and slant, from its own pixels alone."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

# The standard deviations of brightness across and down that a small figure is enlarged towards, in an image
# that runs from -1 to 1. An image that fills its frame has 0.58, and is not enlarged.
WIDTH, HEIGHT = 0.48, 0.52
ENLARGEMENT = 0.7


def resized(images: Tensor, height: int, width: int) -> Tensor:
    if images.shape[2:] == (height, width):
        return images
    return functional.interpolate(images, (height, width), mode="bilinear", antialias=True)


def in_grey(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else images.mean(1, keepdim=True)


def upright(images: Tensor) -> Tensor:
    """Centres the brightness, removes the slant of a tall figure, and enlarges a small one."""
    powers, places = (constant.to(images.device) for constant in _frame(*images.shape[2:]))
    # In float32 a small figure's spread would be left to rounding, which differs with its place in a chunk.
    sums = torch.addmm(1e-6 * powers.sum(1), in_grey(images).flatten(1).double(), powers.T)
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    xx, yy, xy = xx - x * x, yy - y * y + 1e-3, xy - x * y
    # A wide figure's slant is its shape, not its posture.
    slant = (xy / (yy + 2 * (xx - yy).relu())).clamp(-1, 1)
    xx = (xx - 2 * slant * xy + slant * slant * yy).clamp(min=1e-3)
    width = (xx.sqrt() / WIDTH).clamp(0.3, 1) ** ENLARGEMENT
    height = (yy.sqrt() / HEIGHT).clamp(0.3, 1) ** ENLARGEMENT
    grid = torch.stack([width, slant * height, x, height, y], 1).float() @ places
    return functional.grid_sample(
        images, grid.view(-1, *images.shape[2:], 2), padding_mode="border", align_corners=False
    )


@cache
def _frame(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Over the pixels: 1, x, y, xx, yy and xy; and how each term of the map moves the (x, y) to sample."""
    positions = ((2 * torch.arange(size) + 1) / size - 1 for size in (height, width))
    y, x = (each.flatten() for each in torch.meshgrid(*positions, indexing="ij"))
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    moves = [(x, zero), (y, zero), (one, zero), (zero, y), (zero, one)]
    powers = torch.stack([one, x, y, x * x, y * y, x * y])
    return powers.double(), torch.stack([torch.stack(move, 1).flatten() for move in moves])
