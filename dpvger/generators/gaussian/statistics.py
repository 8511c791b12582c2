"""At the site: Gaussian mechanisms that share one budget.

Each mechanism's share and sensitivity may depend on earlier noisy outputs. That is sound because the shares
of mu^2 sum to one on every path, and Gaussian DP composes fully adaptively (Smith and Thakurta, 2022).
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from dpvger.base.files import check_arrays
from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian.recipe import COUNT_SHARE, PILOT_SHARE, clip_norm, recipe_of
from dpvger.generators.kinds import Task
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.calibration import share_of
from dpvger.privacy.clipping import clip_rows
from dpvger.privacy.curator import Curator
from dpvger.release import MAX_COUNT, Generator
from dpvger.studies.study import Study

CHUNK_VALUES = 1 << 17
SMALLEST_CLIP = 0.05
LARGEST_VALUE = 1e15


def fit(vectors: Tensor, task: Task, curator: Curator) -> Generator:
    """DP for adding or removing one vector.

    A pilot count picks the shares. A large batch first finds a rough centre and radius, so that its sum and
    second moment are of tightly clipped residuals. A small one works about the origin.
    """
    bound, size = clip_norm(task.study), vectors.shape[1]
    mechanism = partial(share_of, task.budget)
    pilot = curator.count(mechanism(PILOT_SHARE, "pilot count", 1), len(vectors))
    shares = recipe_of(task.study).shares(pilot, size, task.budget)
    # The pilot also sets this release's weight in a pool. Dividing by it too would bias the pooled mean.
    count = curator.count(mechanism(COUNT_SHARE, "count", 1), len(vectors))
    arrays: dict[str, Tensor] = {}
    centre, clip = vectors.new_zeros(size, dtype=torch.float64), bound
    if shares.centre:
        divisor, bound = max((pilot + count) / 2, 1), shares.reach * bound
        centre = _centre(vectors, divisor, mechanism(shares.centre, "centre", bound), curator)
        radius = _radius(vectors, centre, divisor, mechanism(shares.radius, "radius", bound), curator)
        clip = min(max(shares.slack * radius, SMALLEST_CLIP * bound), bound)
        arrays["centre"] = centre
    exact = residual_sums(vectors, centre, clip, bool(shares.moment))
    arrays["sum"] = curator.release(mechanism(shares.sum, "sum", clip), exact["sum"])
    if shares.moment:
        arrays["moment"] = curator.release(mechanism(shares.moment, "moment", clip**2), exact["moment"])
    return Generator(
        count, {name: each.float().cpu().numpy() for name, each in arrays.items()}, {"pilot": pilot}
    )


def residual_sums(vectors: Tensor, centre: Tensor, clip: float, with_moment: bool) -> dict[str, Tensor]:
    """The `sum` and second `moment` of clipped residuals, of sensitivity `clip` and its square."""
    total = torch.zeros_like(centre)
    moment = total.new_zeros((len(total), len(total)) if with_moment else 0)
    for residuals in _residuals(vectors, centre, clip):
        total += residuals.sum(0)
        if with_moment:
            moment.addmm_(residuals.T, residuals)
    return {"sum": total, "moment": packed(moment)} if with_moment else {"sum": total}


def _chunks(vectors: Tensor) -> tuple[Tensor, ...]:
    return torch.split(vectors, max(CHUNK_VALUES // vectors.shape[1], 256))


def _residuals(vectors: Tensor, centre: Tensor, clip: float) -> Iterator[Tensor]:
    return (clip_rows(chunk - centre, clip) for chunk in _chunks(vectors))


def _centre(vectors: Tensor, divisor: float, mechanism: Mechanism, curator: Curator) -> Tensor:
    """A rough mean, shrunk by the part of its length that is expected to be noise."""
    total = vectors.new_zeros(vectors.shape[1], dtype=torch.float64)
    for chunk in _chunks(vectors):
        total += clip_rows(chunk, mechanism.sensitivity).sum(0)
    total = curator.release(mechanism, total)
    noise = len(total) * mechanism.sigma**2
    kept = 1 - noise / total.square().sum().clamp(min=noise)
    return (total * kept / divisor).float().double()


def _radius(vectors: Tensor, centre: Tensor, divisor: float, mechanism: Mechanism, curator: Curator) -> float:
    """The mean distance from the centre."""
    return curator.release(mechanism, distance_sum(vectors, centre, mechanism.sensitivity)).item() / divisor


def distance_sum(vectors: Tensor, centre: Tensor, bound: float) -> Tensor:
    total = centre.new_zeros(1)
    for chunk in _chunks(vectors):
        lengths = torch.linalg.vector_norm(chunk - centre, dim=1, keepdim=True)
        total += clip_rows(lengths, bound).sum()
    return total


def _triangle(size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = torch.triu_indices(size, size, device=device)
    return rows, columns, (2 - (rows == columns).double()).sqrt()


def packed(matrix: Tensor) -> Tensor:
    """A symmetric matrix's upper triangle, scaled so that its L2 norm is the matrix's Frobenius norm."""
    rows, columns, scale = _triangle(len(matrix), matrix.device)
    return matrix[rows, columns] * scale


def unpacked(triangle: Tensor) -> Tensor:
    size = math.isqrt(2 * len(triangle))
    rows, columns, scale = _triangle(size, triangle.device)
    matrix = triangle.new_empty(size, size)
    matrix[rows, columns] = matrix[columns, rows] = triangle / scale
    return matrix


def check(generator: Generator, study: Study) -> None:
    size = encoder_of(study).dimension
    optional = {"centre": (size,), "moment": (size * (size + 1) // 2,)}
    shapes = {"sum": (size,)} | {name: shape for name, shape in optional.items() if name in generator.arrays}
    check_arrays(generator.arrays, shapes, LARGEST_VALUE)
    pilot = generator.form.get("pilot")
    if not isinstance(pilot, int) or abs(pilot) > MAX_COUNT:
        raise ValueError("its pilot count is missing, or absurd")
    sigmas = {each.name: each.sigma for each in generator.mechanisms}
    noised = {"pilot count", "count", *shapes} - {"centre"}  # A sum's centre is given, not measured.
    if not all(1e-9 < sigmas.get(name, 0) < 1e12 for name in noised):
        raise ValueError("its receipt does not give a usable noise level for every statistic")
