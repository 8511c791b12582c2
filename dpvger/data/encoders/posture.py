"""Brings each image to a standard size, place and slant, from its own pixels alone."""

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


def upright(images: Tensor) -> Tensor:
    """Centres the brightness, removes the slant of a tall figure, and enlarges a small one."""
    across, down = (_positions(size, images) for size in (images.shape[3], images.shape[2]))
    mass = images.mean(1) + 1e-6
    mass /= mass.sum((1, 2), keepdim=True)
    # moments[:, i, j] is the mean of y^i x^j.
    moments = torch.vander(down, 3, increasing=True).T @ (mass @ torch.vander(across, 3, increasing=True))
    x, y = moments[:, 0, 1], moments[:, 1, 0]
    xx, yy, xy = moments[:, 0, 2] - x * x, moments[:, 2, 0] - y * y + 1e-3, moments[:, 1, 1] - x * y
    # A wide figure's slant is its shape, not its posture.
    slant = (xy / (yy + 2 * (xx - yy).relu())).clamp(-1, 1)
    xx = (xx - 2 * slant * xy + slant * slant * yy).clamp(min=1e-3)
    width = (xx.sqrt() / WIDTH).clamp(0.3, 1) ** ENLARGEMENT
    height = (yy.sqrt() / HEIGHT).clamp(0.3, 1) ** ENLARGEMENT
    maps = torch.stack([width, torch.zeros_like(x), slant * height, height, x, y], 1).view(-1, 3, 2)
    rows, columns = torch.meshgrid(down, across, indexing="ij")
    points = torch.stack([columns, rows, torch.ones_like(rows)], 2).view(-1, 3)
    grid = (points @ maps).view(-1, *rows.shape, 2)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _positions(size: int, like: Tensor) -> Tensor:
    return ((2 * torch.arange(size) + 1) / size - 1).to(like)
