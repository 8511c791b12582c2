"""At the site: three Gaussian mechanisms that share one budget."""

import math

import torch
from torch import Tensor

from dpvger.data.encoders.choice import encoder_of
from dpvger.files import check_arrays
from dpvger.generators.kinds import Task
from dpvger.privacy.calibration import share_of
from dpvger.privacy.clipping import clip_rows
from dpvger.privacy.curator import Curator
from dpvger.release import Generator
from dpvger.study import Study

CHUNK_ROWS = 2048


def _recipe(study: Study) -> tuple[tuple[float, float, float], float, float]:
    if study.encoder.kind == "table":
        bound = math.sqrt(len(study.data.columns))
        return (0.05, 0.7, 0.25), bound, bound
    return (
        ((0.02, 0.28, 0.7), 1.0, 0.4) if study.encoder.kind == "gradients" else ((0.02, 0.1, 0.88), 10.0, 5.0)
    )


def fit(vectors: Tensor, task: Task, curator: Curator) -> Generator:
    shares, clip, residual_clip = _recipe(task.study)
    size = vectors.shape[1]
    count = curator.count(share_of(task.budget, shares[0], "count", 1), len(vectors))
    total = vectors.new_zeros(size, dtype=torch.float64)
    for chunk in vectors.split(CHUNK_ROWS):
        total += clip_rows(chunk, clip).sum(0)
    total = curator.release(share_of(task.budget, shares[1], "sum", clip), total)
    centre = clip_rows(total[None] / max(count, 1), clip)
    moment = total.new_zeros(size, size)
    for chunk in vectors.split(CHUNK_ROWS):
        residuals = clip_rows(chunk - centre, residual_clip)
        moment.addmm_(residuals.T, residuals)
    moment = curator.release(share_of(task.budget, shares[2], "moment", residual_clip**2), moment)
    arrays = {"sum": total, "moment": (moment + moment.T) / 2}
    return Generator(count, {name: array.float().cpu().numpy() for name, array in arrays.items()})


def check(generator: Generator, study: Study) -> None:
    size = encoder_of(study).dimension
    check_arrays(generator.arrays, {"sum": (size,), "moment": (size, size)}, 1e15)
