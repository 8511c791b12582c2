"""An encoder from outside: an image, shrunk to a few pixels a side."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from dpvger import Study
from dpvger.plugin import Encoder, EncoderKind


class ThumbnailKind(EncoderKind):
    """What a study may write, as in `encoder: {kind: thumbnail, side: 7}`."""

    code = "dpvger_thumbnail:Thumbnail"
    reads = "images"

    side: int = Field(default=7, ge=2, le=32)


class Thumbnail(Encoder):
    def __init__(self, study: Study) -> None:
        assert isinstance(study.encoder, ThumbnailKind)
        self.side = study.encoder.side
        self.dimension, self.bound = self.side**2, 1.0

    def _encode(self, chunk: Tensor) -> Tensor:
        """Each vector comes from its own image alone: no mean, scale or other statistic of the chunk."""
        small = functional.adaptive_avg_pool2d(chunk.mean(1), self.side)
        return functional.normalize(small.flatten(1), dim=1)
