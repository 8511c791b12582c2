"""The encoder for features that users have computed themselves."""

import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.base import Encoder
from dpvger.studies.encoder_settings import VectorsSettings
from dpvger.studies.study import Study


class Vectors(Encoder):
    """Each row as it is, with 0 for a missing value, and scaled down to the bound if it is longer."""

    def __init__(self, study: Study) -> None:
        assert isinstance(study.encoder, VectorsSettings)
        self.dimension, self.bound = study.encoder.length, study.encoder.bound

    def _encode(self, chunk: Tensor) -> Tensor:
        rows = chunk.nan_to_num(0.0).double()
        lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        return (rows * (self.bound / lengths.clamp(min=self.bound))).float()

    def decode(self, vectors: Tensor) -> Array:
        return vectors.cpu().numpy()
