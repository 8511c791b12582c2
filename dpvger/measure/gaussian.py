"""At the site: the queries of the `gaussian` generator, and their plans for a release and for a share.

Each mechanism's share and sensitivity may depend on earlier noisy outputs. That is sound because the shares
of mu^2 sum to one on every path, and Gaussian DP composes fully adaptively (Smith and Thakurta, 2022).
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from dpvger.base.files import MAX_BYTES, Array
from dpvger.encoders.choice import encoder_of
from dpvger.measure.kinds import Task
from dpvger.privacy.accounting import SCORES, gaussian_mu
from dpvger.privacy.budget import Budget, Measurement, Mechanism
from dpvger.privacy.curator import Curator, Query, clip_rows
from dpvger.release import MAX_COUNT, Generator
from dpvger.secagg.messages import Hint, LabelLayout, Statistic
from dpvger.studies.study import Study

PILOT_SHARE = 0.02
COUNT_SHARE = 0.05
MAX_NOISE_RATIO = 0.5
POOLING = 4  # Later sums are pooled with a share's own, so a second moment pays from a smaller count.


@dataclass(frozen=True)
class Shares:
    """Shares of the budget's mu^2. A statistic with no share is not released; the sum gets what is left."""

    centre: float = 0
    radius: float = 0
    moment: float = 0
    joint: float = 0  # For a second moment of all labels' records.

    @property
    def left(self) -> float:
        """For the sum and the further statistics."""
        return 1 - PILOT_SHARE - COUNT_SHARE - self.centre - self.radius - self.joint


@dataclass(frozen=True)
class Recipe:
    """For one kind of vector. docs/results/images.md says what a part buys."""

    tiers: dict[float, Shares]  # By the least size of a label's batch: see `size_of`.
    individuality: float  # How far a label's covariance is expected to stray from the shared one.
    ridge: float  # Added to every variance, in units of the noise in the shared covariance's spectrum.
    spread: float  # Samples are this much wider than the estimate.
    unhinted: int = MAX_COUNT  # The records of a label that a sum expects, until a hint tells.
    pooling: int = POOLING

    def shares(self, count: float, dimension: int, budget: Budget) -> Shares:
        return self.tiers[max(least for least in self.tiers if least <= size_of(count, dimension, budget))]


def size_of(count: float, dimension: int, budget: Budget) -> float:
    """A count in units of sqrt(dimension) / mu, the least length of the noise in a sum of unit vectors."""
    return max(count, 0) * gaussian_mu(budget.epsilon, budget.delta) / math.sqrt(dimension)


IMAGES = Recipe(
    tiers={
        0: Shares(),
        3.5: Shares(centre=0.08, radius=0.01, moment=0.66),
    },
    individuality=0.2,
    ridge=0.1,
    spread=1.2,
)
# Public images tell the covariance better than a noisy moment does, unless records are very many.
REFERENCED = replace(IMAGES, tiers={0: Shares(), 35: IMAGES.tiers[3.5]}, unhinted=0, pooling=1)
TABLES = Recipe(
    tiers={
        0: Shares(moment=0.2),
        12: Shares(centre=0.08, radius=0.02, moment=0.25),
    },
    individuality=0,
    ridge=1.5,
    spread=1.2,
)


def recipe_of(study: Study) -> Recipe:
    if study.data.image is None:
        return TABLES
    return REFERENCED if study.encoder.kind == "reference" else IMAGES


def clip_norm(study: Study) -> float:
    """The length to which a fit clips each vector. Large batches also clip residuals to their mean length."""
    return encoder_of(study).bound


def noise_ratio(study: Study, budget: Budget, count: float, releases: int = 1) -> float:
    """The length of the noise in a label's pooled mean, over the length of a vector, from public sizes.

    `count` is the label's expected number of records in each release. Above MAX_NOISE_RATIO the noise is
    about as long as the distance between two labels' means.
    """
    if count <= 0 or releases <= 0:
        return math.inf
    dimension = encoder_of(study).dimension
    # A large batch has a smaller share for its sum, but a tighter clip that about makes up for it.
    small = recipe_of(study).tiers[0]
    mu = gaussian_mu(budget.epsilon, budget.delta) * math.sqrt(small.left - small.moment)
    return math.sqrt(dimension / releases) / (mu * count)


CHUNK_VALUES = 1 << 17
SMALLEST_CLIP = 0.05
RADIUS_SHARE = 0.02  # In a sum, where the radius serves later hints.
MOST_BYTES = MAX_BYTES * 7 // 8  # A share that second moments would make too large to send goes without them.


@dataclass(frozen=True)
class Ball:
    """Vectors count as residuals from `centre`, in float64, and at most `clip` long."""

    centre: Tensor
    clip: float

    def residuals(self, vectors: Tensor) -> Iterator[Tensor]:
        return (clip_rows(chunk - self.centre, self.clip) for chunk in _chunks(vectors))


def _chunks(vectors: Tensor) -> tuple[Tensor, ...]:
    return torch.split(vectors, max(CHUNK_VALUES // vectors.shape[1], 256))


class Count(Query):
    def __init__(self, name: str) -> None:
        self.name, self.size, self.sensitivity = name, 1, 1

    def exact(self, vectors: Tensor) -> Tensor:
        return torch.tensor([len(vectors)], dtype=torch.float64)


class Sum(Query):
    """Of the residuals."""

    def __init__(self, ball: Ball, name: str = "sum") -> None:
        self.ball, self.name, self.size, self.sensitivity = ball, name, len(ball.centre), ball.clip

    def exact(self, vectors: Tensor) -> Tensor:
        total = torch.zeros_like(self.ball.centre)
        for residuals in self.ball.residuals(vectors):
            total += residuals.sum(0)
        return total


class Radius(Query):
    """The sum of the distances from the centre, each at most the clip."""

    def __init__(self, ball: Ball, name: str = "radius") -> None:
        self.ball, self.name, self.size, self.sensitivity = ball, name, 1, ball.clip

    def exact(self, vectors: Tensor) -> Tensor:
        total = self.ball.centre.new_zeros(1)
        for chunk in _chunks(vectors):
            lengths = torch.linalg.vector_norm(chunk - self.ball.centre, dim=1, keepdim=True)
            total += clip_rows(lengths, self.ball.clip).sum()
        return total


class Further(Query):
    """A statistic of the residuals that a release or a share may hold beside their sum. See FURTHER."""

    @abstractmethod
    def __init__(self, ball: Ball) -> None: ...

    @abstractmethod
    def share(self, shares: Shares) -> float:
        """Of mu^2, which the sum gives up. With none, it is not measured."""


class Moment(Further):
    """The sum of the residuals' outer products, `packed`."""

    name = "moment"

    def __init__(self, ball: Ball, name: str = name) -> None:
        self.ball, self.name = ball, name
        self.size, self.sensitivity = math.comb(len(ball.centre) + 1, 2), ball.clip**2

    def share(self, shares: Shares) -> float:
        return shares.moment

    def exact(self, vectors: Tensor) -> Tensor:
        moment = self.ball.centre.new_zeros(vectors.shape[1], vectors.shape[1])
        for residuals in self.ball.residuals(vectors):
            moment.addmm_(residuals.T, residuals)
        return packed(moment)


# The pilot also sets a release's weight in a pool. Dividing by it too would bias the pooled mean.
COUNTS = ((Count("pilot count"), PILOT_SHARE), (Count("count"), COUNT_SHARE))
FURTHER: list[type[Further]] = [Moment]
"""A class that is listed here is measured in plain releases and in sums, and meets the audit."""


def planned(ball: Ball, shares: Shares) -> list[tuple[Query, float]]:
    """The queries whose measurements are a generator's arrays, each with its share of mu^2."""
    further = [(query, query.share(shares)) for query in (kind(ball) for kind in FURTHER)]
    left = shares.left - sum(share for _, share in further)
    return [(Sum(ball), left), *((query, share) for query, share in further if share)]


@lru_cache(maxsize=2)
def _triangle(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, columns = torch.triu_indices(size, size, device=device)
    return rows * size + columns, (2 - (rows == columns).double()).sqrt()


def packed(matrix: Tensor) -> Tensor:
    """A symmetric matrix's upper triangle, scaled so that its L2 norm is the matrix's Frobenius norm."""
    places, scale = _triangle(len(matrix), matrix.device)
    return matrix.flatten().index_select(0, places) * scale


def unpacked(triangle: Tensor) -> Tensor:
    size = math.isqrt(2 * len(triangle))
    places, scale = _triangle(size, triangle.device)
    upper = triangle.new_zeros(size * size).index_copy_(0, places, (triangle / scale).to(triangle))
    return upper.view(size, size) + upper.view(size, size).triu(1).T


def fit(vectors: Tensor, task: Task, curator: Curator) -> Generator:
    """DP for adding or removing one vector."""
    return fit_counted(vectors, task, curator, *counted(vectors, task, curator))


def counted(vectors: Tensor, task: Task, curator: Curator) -> tuple[int, int]:
    pilot, count = (curator.count(query.priced(task.budget, share), len(vectors)) for query, share in COUNTS)
    return pilot, count


def fit_counted(
    vectors: Tensor, task: Task, curator: Curator, pilot: int, count: int, ball: Ball | None = None
) -> Generator:
    """The pilot count picks the shares.

    A large batch first finds a rough centre and radius, so that its sum and second moment are of tightly
    clipped residuals. A small one works in the given `ball`, or about the origin.
    """

    def measure(query: Query, share: float) -> Measurement:
        return curator.measure(query, vectors, query.priced(task.budget, share))

    origin = vectors.new_zeros(vectors.shape[1], dtype=torch.float64)
    shares = recipe_of(task.study).shares(pilot, len(origin), task.budget)
    arrays = {"centre": ball.centre.cpu().numpy()} if ball else {}
    ball = ball if ball and not shares.centre else Ball(origin, clip_norm(task.study))
    if shares.centre:
        divisor, bound = max((pilot + count) / 2, 1), ball.clip
        centre = shrunk(measure(Sum(Ball(origin, bound), "centre"), shares.centre), divisor).to(origin)
        radius = measure(Radius(Ball(centre, bound)), shares.radius).value.item() / divisor
        ball = Ball(centre, min(max(radius, SMALLEST_CLIP * bound), bound))
        arrays["centre"] = centre.cpu().numpy()
    arrays |= {query.name: measure(query, share).value for query, share in planned(ball, shares)}
    return generator(pilot, count, arrays)


def generator(pilot: int, count: int, arrays: dict[str, Array]) -> Generator:
    return Generator(count, {name: each.astype("<f4") for name, each in arrays.items()}, {"pilot": pilot})


def shrunk(measured: Measurement, divisor: float) -> Tensor:
    """A rough mean in float32, shrunk by the part of its length that is expected to be noise."""
    total = torch.from_numpy(measured.value)
    noise = len(total) * measured.sigma**2
    kept = 1 - noise / total.square().sum().clamp(min=noise)
    return (total * kept / divisor).float()


def lay_out(study: Study, budget: Budget, hint: Hint | None, shares: Shares | None = None) -> LabelLayout:
    """In a secure sum all sites use one centre and clip, so the server's hint stands for the first stage.

    Without a hint within the study's bounds, it works about the origin. Its count picks any missing `shares`.
    """
    bound, size, recipe = clip_norm(study), encoder_of(study).dimension, recipe_of(study)
    if hint is None or len(hint.centre) not in (0, size) or math.hypot(*hint.centre) > bound:
        hint = Hint(centre=(), clip=bound, count=recipe.unhinted)
    clip = min(max(hint.clip, SMALLEST_CLIP * bound), bound)
    shares = shares or Shares(moment=recipe.shares(recipe.pooling * hint.count, size, budget).moment)
    if len(study.labels) * size * (4 * size + 40) > MOST_BYTES:  # The words, and the centre as text.
        shares = replace(shares, moment=0)
    centre, shares = torch.zeros(size), replace(shares, radius=RADIUS_SHARE)
    plan = (*COUNTS, (Radius(Ball(centre, bound)), shares.radius), *planned(Ball(centre, clip), shares))
    statistics = (Statistic(mechanism=portable(it.priced(budget, share)), size=it.size) for it, share in plan)
    return LabelLayout(centre=hint.centre, statistics=tuple(statistics))


def portable(mechanism: Mechanism) -> Mechanism:
    """Rounds the noise up to 20 bits, so that sites whose libraries differ in the last bit still agree."""
    fraction, exponent = math.frexp(mechanism.noise_multiplier)
    multiplier = math.ldexp(math.ceil(fraction * 2**20), exponent - 20)
    return mechanism.model_copy(update={"noise_multiplier": multiplier})


def centre_of(given: Sequence[float], vectors: Tensor) -> Tensor:
    """A server's centre for these vectors, or the origin if it is empty."""
    centre = vectors.new_tensor(given or [0] * vectors.shape[1], dtype=torch.float64)
    centre[centre.abs() < 1e-30] = 0  # Else it could bring subnormal products, which are slow.
    return centre


def contribute(vectors: Tensor, layout: LabelLayout, curator: Curator) -> list[Measurement]:
    """Measures what a share's layout lists, in its order, but for the scores at its end."""
    listed = {each.mechanism.name: each.mechanism for each in layout.statistics}
    centre = centre_of(layout.centre, vectors)
    wide, ball = (Ball(centre, listed[name].sensitivity) for name in ("radius", "sum"))
    known = (*(query for query, _ in COUNTS), Radius(wide), Sum(ball), *(kind(ball) for kind in FURTHER))
    queries = {query.name: query for query in known}
    return [curator.measure(queries[name], vectors, each) for name, each in listed.items() if name != SCORES]
