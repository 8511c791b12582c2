"""At the site: a centre and a second moment of all labels' vectors together, for scans.

One label of a few hundred scans cannot pay for a covariance. Labels can share one, which takes the noise only
once. These are joint statistics: any record may reach them, so each label's receipt lists them, and the
shares of mu^2 of the joint statistics and of one label sum to one on every path.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dpvger.encoders.choice import encoder_of
from dpvger.measure import gaussian
from dpvger.measure.gaussian import POOLING, SMALLEST_CLIP, Ball, Moment, Radius, Shares, Sum, planned, shrunk
from dpvger.measure.kinds import Task
from dpvger.privacy.budget import Budget, Measurement
from dpvger.privacy.curator import Curator, Query
from dpvger.release import Generator
from dpvger.secagg.messages import Hints, LabelLayout, Statistic
from dpvger.studies.study import Study

TIERS = {  # By the least size of the whole batch: see `size_of`.
    0: Shares(),
    10: Shares(centre=0.12, radius=0.02, joint=0.24),
    25: Shares(centre=0.05, radius=0.01, joint=0.35),
}
OWN = 20  # The mean size of a label from which each does better with a covariance of its own.
DOMINANT = 0.8  # With more of the records, a label has little to gain, and its centre is not the others'.
OWN_RADIUS = 0.02  # Of mu^2. It shows if a label lies far from the rest.
LOOSE = 0.95  # A probe with a wider clip knows next to nothing.
TIGHT = 0.5  # The clip that these sizes suppose. A moment's noise grows with its square.
UNHINTED = Shares(joint=0.4)  # About the origin, a moment has far more noise.
SCATTER, SCALED = "scatter", "scaled scatter"


def _shares(count: float, labels: int, study: Study, budget: Budget) -> Shares | None:
    """For `count` records in all. None if labels are to be measured each by itself."""
    size = gaussian.size_of(count, encoder_of(study).dimension, budget)
    return None if size >= OWN * labels else TIERS[max(least for least in TIERS if least <= size)]


def _probed(probe: Sequence[float], study: Study, vectors: Tensor) -> dict[str, Ball]:
    """From a probe, which is a centre and then each label's clip. Any is safe: noise follows the clip."""
    size = vectors.shape[1]
    if len(probe) != size + len(study.labels) or not math.hypot(*probe[:size]) <= 1:
        return {}
    centre, clips = gaussian.centre_of(probe[:size], vectors), zip(study.labels, probe[size:], strict=True)
    return {label: Ball(centre, max(clip, SMALLEST_CLIP)) for label, clip in clips if clip <= LOOSE}


def fit(
    batches: Mapping[str, tuple[Tensor, Curator]],
    probe: Sequence[float],
    task: Task,
    joint_curator: Callable[[], Curator],
) -> tuple[dict[str, Generator], Generator | None]:
    """Each label's generator from its unit vectors and its curator, and any joint statistics.

    The pilot counts pick the shares. A middling batch finds one centre and clip for its labels' sums, and
    then the scatter of all vectors about the means that those give. Any other is measured label by label: a
    small label about the `probe`, if there is one.
    """

    def measure(curator: Curator, vectors: Tensor, query: Query, share: float) -> Measurement:
        return curator.measure(query, vectors, query.priced(task.budget, share))

    counts = {it: gaussian.counted(vectors, task, curator) for it, (vectors, curator) in batches.items()}
    shares = _shares(sum(pilot for pilot, _ in counts.values()), len(counts), task.study, task.budget)
    every = torch.cat([vectors for vectors, _ in batches.values()])
    sizes = {label: max(sum(both) / 2, 1) for label, both in counts.items()}
    if not shares or not shares.joint or max(sizes.values()) > DOMINANT * sum(sizes.values()):
        given = _probed(probe, task.study, every)
        return {
            label: gaussian.fit_counted(vectors, task, curator, *counts[label], given.get(label))
            for label, (vectors, curator) in batches.items()
        }, None

    joint, total = joint_curator(), sum(sizes.values())
    origin = every.new_zeros(every.shape[1], dtype=torch.float64)
    rough = measure(joint, every, Sum(Ball(origin, 1), "joint centre"), shares.centre)
    centre = shrunk(rough, total).to(origin)
    radius = measure(joint, every, Radius(Ball(centre, 1), "joint radius"), shares.radius)
    # It errs high, as too tight a clip costs more than too loose a one.
    clip = max(radius.value.item() + radius.sigma, 4 * radius.sigma) / total
    clip, spent = min(max(clip, SMALLEST_CLIP), 1), replace(shares, radius=shares.radius + OWN_RADIUS)

    generators, residuals, between = {}, [], 0.0
    for label, (vectors, curator) in batches.items():
        # The joint clip would pull a far label's mean towards the centre.
        own = measure(curator, vectors, Radius(Ball(centre, 1)), OWN_RADIUS)
        ball = Ball(
            centre, min(max((own.value.item() - own.sigma / 2) / max(sizes[label], 2 * own.sigma), clip), 1)
        )
        found = {it.name: measure(curator, vectors, it, share) for it, share in planned(ball, spent)}
        arrays = {"centre": centre.cpu().numpy()} | {name: each.value for name, each in found.items()}
        generators[label] = gaussian.generator(*counts[label], arrays)
        shift = shrunk(found["sum"], sizes[label])
        shift *= ball.clip / max(float(shift.norm()), ball.clip)
        between += float(shift @ shift) * sizes[label] / total
        residuals.append(vectors - (centre + shift.to(centre)).to(vectors))
    within = Ball(origin, math.sqrt(max(clip**2 - between, clip**2 / 4)))
    scatter = measure(joint, torch.cat(residuals), Moment(within, SCATTER), shares.joint)
    return generators, Generator(0, {SCATTER: scatter.value.astype("<f4")}, {}, joint.mechanisms)


def lay_out(study: Study, budget: Budget, hints: Hints) -> tuple[dict[str, LabelLayout], LabelLayout | None]:
    """Each label's part of a share, and any joint one. Hints stand for the centre and the pilot counts."""
    known = [hints[label] for label in study.labels if label in hints]
    counts = [POOLING * it.count * (TIGHT / min(max(it.clip, TIGHT), 1)) ** 2 for it in known]
    shares = _shares(sum(counts), len(counts), study, budget) if counts else UNHINTED
    shares = shares and Shares(joint=shares.joint)
    labels = {it: gaussian.lay_out(study, budget, hints.get(it), shares) for it in study.labels}
    if not (shares and shares.joint):
        return labels, None
    query = Moment(Ball(torch.zeros(encoder_of(study).dimension), 1), SCALED)
    statistic = Statistic(mechanism=gaussian.portable(query.priced(budget, shares.joint)), size=query.size)
    return labels, LabelLayout(centre=(), statistics=(statistic,))


def contribute(
    batches: Mapping[str, Tensor], labels: Mapping[str, LabelLayout], joint: LabelLayout, curator: Curator
) -> list[Measurement]:
    """The second moment of the residuals of all labels, each in units of its own label's clip."""
    scaled = []
    for label, vectors in batches.items():
        [clip] = (it.mechanism.sensitivity for it in labels[label].statistics if it.mechanism.name == "sum")
        scaled.append((vectors - gaussian.centre_of(labels[label].centre, vectors).to(vectors)) / clip)
    rows = torch.cat(scaled)
    query = Moment(Ball(rows.new_zeros(rows.shape[1], dtype=torch.float64), 1), SCALED)
    return [curator.measure(query, rows, each.mechanism) for each in joint.statistics]
