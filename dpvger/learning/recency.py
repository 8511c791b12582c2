"""Weights that favour recent rounds, and keep a label that has stopped arriving."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from dpvger.base.files import Array
from dpvger.learning.replay import Replay
from dpvger.release import Header, Release
from dpvger.studies.study import Study

CLEAR = 4.0  # Deviations of its noise, over which a count shows that records came.
LEAST_WEIGHT = 1e-6


def recent_replay(
    study: Study, headers: Sequence[Header], releases: Iterable[Release], half_life: float
) -> Replay:
    """A round's weight halves every `half_life` rounds, counted back from when each label last arrived.

    `headers` are those of `releases`, which need not all be in memory at once.
    """
    counts: defaultdict[str, defaultdict[int, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for header in headers:
        for label, entry in header.labels.items():
            sigma = next((each.sigma for each in entry.mechanisms if each.name == "count"), 0.0)
            counts[label][header.round] += entry.count, min(sigma, 1e12) ** 2
    weights = {label: _weights(dict(sorted(own.items())), half_life) for label, own in counts.items()}
    # Each label's weights add up to the same, so that weighted counts still give the prevalence.
    totals = {label: sum(own.values()) for label, own in weights.items()}
    scales = {label: min(totals.values()) / total for label, total in totals.items()}
    replay = Replay(study)
    for release in releases:
        replay.add(release, {it: weights[it][release.header.round] * scales[it] for it in release.generators})
    return replay


def _weights(by_round: dict[int, Array], half_life: float) -> dict[int, float]:
    """`by_round` holds a label's noisy count and the variance of its noise.

    Ageing stops before the label's weighted count falls under half of its peak. Later rounds have full weight
    if they hold records, and none if they hold only noise. A label too rare to tell from noise never ages.
    """
    rounds, (counts, noises) = np.array(list(by_round)), np.array(list(by_round.values())).T
    ages = rounds[:, None] - rounds
    decays = np.where(ages >= 0, 0.5 ** (ages.clip(min=0) / half_life), 0)
    kept = decays @ counts
    if not (kept > CLEAR * np.sqrt(decays**2 @ noises)).any():
        return dict.fromkeys(by_round, 1.0)
    last = np.flatnonzero(kept >= kept.max() / 2)[-1]
    later = rounds > rounds[last]
    weights = decays[last] + later * (counts[later].sum() > CLEAR * np.sqrt(noises[later].sum()))
    return dict(zip(by_round, weights.clip(min=LEAST_WEIGHT).tolist(), strict=True))
