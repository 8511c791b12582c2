"""For stained slides, skin and the retina: colour and texture, pooled by tone and not by place."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.encoders.base import Encoder
from dpvger.encoders.images import cosines, resized, synthetic_scans, whitening_of
from dpvger.studies.schema import ImageShape
from dpvger.studies.study import Study

SIDE = 28
BLURS = (0.7, 1.4, 2.8)  # In pixels. Each ends one band of texture.
TONES = 4
LARGE, FINE_SIDE, FINE_WEIGHT = 56, 96, 0.5
LAYOUT, LAYOUT_WEIGHT = 5, 0.1
SCANS = 1024
WHITENING, FLOOR = 0.4, 0.03
_OPPONENTS = ((1 / 3, 1 / 3, 1 / 3), (1, -1, 0), (-0.5, -0.5, 1))


class Colour(Encoder):
    """Unit vectors, centred and partly whitened by constants that come from synthetic images.

    A large image adds the finest band of a sharper copy.
    """

    def __init__(self, study: Study) -> None:
        shape = study.data.image_shape
        self._views = views_of(shape)
        self.dimension = sum(_width(shape.channels, bands) for _, bands, _ in self._views)

    def _encode(self, chunk: Tensor) -> Tensor:
        parts = []
        for side, bands, weight in self._views:
            centre, whitening = (constant.to(chunk) for constant in constants_of(chunk.shape[1], bands))
            parts.append((features_of(resized(chunk, side, side), bands) - centre) @ whitening * weight)
        return functional.normalize(torch.cat(parts, 1), dim=1)


def views_of(shape: ImageShape) -> list[tuple[int, int, float]]:
    """The side, the number of bands and the weight of each copy of an image."""
    side = min(shape.height, shape.width, FINE_SIDE)
    return [(SIDE, len(BLURS), 1.0)] + [(side, 1, FINE_WEIGHT)] * (side >= LARGE)


def _width(channels: int, bands: int) -> int:
    return TONES * (bands * (3 * channels + 1) + channels + 1) + LAYOUT**2 * _has_layout(channels, bands)


def _has_layout(channels: int, bands: int) -> bool:
    """A grey scan has no colours to spend values on, and most are of a posed body."""
    return channels == 1 and bands > 1


def features_of(images: Tensor, bands: int) -> Tensor:
    """For each tone: the mean of each texture, the mean colour, and the area."""
    channels, side = map(int, images.shape[1:3])
    if channels == 3:
        images = (images.new_tensor(_OPPONENTS) @ images.flatten(2)).view(-1, 3, side, side)
    blurs = [_blur(side, width).to(images) for width in BLURS[:bands]]
    levels = [images, *(blur @ images @ blur.T for blur in blurs)]
    tones = _tones(images[:, :1].flatten(2), levels[1][:, :1].flatten(2))
    areas = tones.mean(2, keepdim=True)
    weights = (tones / ((areas + 0.01) * side**2)).transpose(1, 2)
    maps = (each for band in range(bands) for each in _textures(levels[band], levels[band + 1], band))
    sizes = torch.cat([*(each.flatten(2) @ weights for each in maps), areas.transpose(1, 2)], 1)
    parts = [(sizes + 1e-4).sqrt(), images.flatten(2) @ weights]
    if _has_layout(channels, bands):
        basis = cosines(side, LAYOUT).to(images)
        parts.append(LAYOUT_WEIGHT * basis @ images @ basis.T)
    return torch.cat([part.flatten(1) for part in parts], 1)


def _tones(brightness: Tensor, smooth: Tensor) -> Tensor:
    """Each pixel's share in each tone, from the image's darkest to its brightest.

    Tones part a nucleus from its cytoplasm, or a lesion from skin, wherever in the frame they lie.
    """
    low, high = smooth.amin(2, keepdim=True), smooth.amax(2, keepdim=True)
    place = (((brightness - low) / (high - low + 0.02) - 0.05) / 0.9).clamp(0, 1) * (TONES - 1)
    return (1 - (place - torch.arange(TONES).to(place)[:, None]).abs()).relu()


def _textures(sharp: Tensor, blurred: Tensor, band: int) -> list[Tensor]:
    """Bright spots, dark spots and edges in each channel, and ridges in brightness. None has a direction."""
    spots, framed = 4 * (sharp - blurred), functional.pad(sharp, (1, 1, 1, 1), mode="replicate")
    across, down = framed[..., 2:] - framed[..., :-2], framed[:, :, 2:] - framed[:, :, :-2]
    edges = (across[:, :, 1:-1].square() + down[..., 1:-1].square()).sqrt()
    grey = framed[:, :1]
    straight = grey[:, :, 1:-1, 2:] + grey[:, :, 1:-1, :-2] - grey[:, :, 2:, 1:-1] - grey[:, :, :-2, 1:-1]
    slanted = (across[:, :1, 2:] - across[:, :1, :-2]) / 2
    ridges = (straight.square() + slanted.square()).sqrt()
    return [spots.relu(), (-spots).relu(), 2 * 1.5**band * edges, 2 * 2.5**band * ridges]


@cache
def _blur(side: int, width: float) -> Tensor:
    places = torch.arange(float(side))
    weights = torch.softmax(-(((places[:, None] - places) / width) ** 2) / 2, dim=1)
    return functional.threshold(weights, 1e-8, 0)  # Subnormal numbers would slow a product down.


@cache
def constants_of(channels: int, bands: int) -> tuple[Tensor, Tensor]:
    parts = synthetic_scans(SCANS, SIDE, channels).split(64)
    return whitening_of(torch.cat([features_of(part, bands) for part in parts]), WHITENING, FLOOR)
