"""The `pretrained` encoder beside `gradients`, on the chest X-rays.

python -m benchmarks.pretrained [--side 112] [--runs 5]
"""

from unittest import mock

import torch
from torch import Tensor

from benchmarks.real_data import HEADER, study_row
from dpvger.base import console
from dpvger.encoders.pretrained import Pretrained


def remembering():
    """Encodes each image once for all runs. A vector depends on its own image alone."""
    known: dict[bytes, Tensor] = {}
    encode = Pretrained._encode

    def remembered(encoder: Pretrained, chunk: Tensor) -> Tensor:
        keys = [image.cpu().numpy().tobytes() for image in chunk]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(zip((keys[row] for row in new), encode(encoder, chunk[new]).cpu(), strict=True))
        return torch.stack([known[key] for key in keys])

    return mock.patch.object(Pretrained, "_encode", remembered)


def main(model: str = "facebook/dinov2-small", side: int = 112, runs: int = 5) -> None:
    changes = ["encoder=pretrained", f"encoder.model={model}", f"encoder.side={side}"]
    rows = [study_row("gradients", "pneumonia", [], None, runs)]
    with remembering():
        rows.append(study_row(f"{model} at {side} pixels", "pneumonia", changes, None, runs))
    console.show_table(HEADER[:6], [row[:6] for row in rows])


if __name__ == "__main__":
    console.run(main)
