"""Bounds what one record can add to a statistic."""

import torch
from torch import Tensor


def clip_rows(rows: Tensor, bound: float) -> Tensor:
    """Scales each row to a norm of at most `bound`; a row that is not finite becomes zero.

    Works in float64, which no device computes in reduced precision.
    """
    rows = rows.double()
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    clipped: Tensor = rows * (bound / norms.clamp(min=bound))
    clipped[~norms.isfinite().squeeze(1)] = 0
    return clipped
