"""The scores that the sites' releases give: overall, by round and by subgroup."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpvger.base.files import Array
from dpvger.estimate.score_bootstrap import Tally, kind_of
from dpvger.estimate.summaries import Summary
from dpvger.models.scores import Json
from dpvger.release import ScoreReceipt
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.study import Study

NOT_YET = (
    "No site has scored a batch yet. A site scores with a model that it already holds, so nothing is scored "
    "in the first release or sum, by a site that refuses, or for a label that the model has not met."
)
TOO_NOISY = (
    "The noise is too large for the scores to say anything. More records, fewer releases, a secure sum, "
    "fewer subgroups or a larger `evaluation.share` would help."
)


class _Scored(NamedTuple):
    """One release's `tallies`, of all records and then of each subgroup, in the `labels` that were scored."""

    receipt: ScoreReceipt
    labels: set[str]
    tallies: list[Tally]


def _scored(study: Study, receipt: ScoreReceipt, given: dict[str, Array]) -> _Scored:
    """Sites bin the probability of the second of two labels. If the outcome is the first, all is mirrored."""
    binning, met = receipt.binning, set(receipt.binning.known) & given.keys()
    empty = np.zeros(receipt.evaluation.shape(study.data, len(study.labels)))
    cells = np.stack([given[it] if it in met else empty for it in study.labels], 1).astype(float)
    variance = np.isin(study.labels, list(met)) * receipt.mechanism.sigma**2
    if len(study.labels) == 2 and study.outcome == study.labels[0]:
        binning = binning.model_copy(update={"centre": -binning.centre, "cut": 1 - binning.cut})
        cells, variance = cells[:, ::-1, :, ::-1], variance[::-1]
    return _Scored(receipt, met, [Tally(binning, each, variance) for each in cells])


class Scores:
    """Of some releases: their `sites`, the `labels` that were scored, and the `models` by SHA-256."""

    def __init__(self, study: Study, scored: Sequence[_Scored], group: int = 0) -> None:
        self.sites = frozenset(site for each in scored for site in each.receipt.sites)
        self.labels = tuple(label for label in study.labels if any(label in each.labels for each in scored))
        self.models = sorted({each.receipt.binning.model for each in scored})
        self._kind = kind_of(study)
        self.bootstrap = self._kind(study, (each.tallies[group] for each in scored)) if scored else None

    def json(self) -> Json:
        if own := self.bootstrap:
            return {"records": max(round(own.records), 0), **own.scores()}
        return {"records": 0, **self._kind.NONE}


def private_scores(
    study: Study, evaluation: Evaluation, summaries: Sequence[Summary]
) -> tuple[Json, dict[int, Scores]]:
    """As results.json has them, and by round. `summaries` are in order of round.

    It takes the histograms that have this study's layout, and in them the labels that the model had met.
    """
    by_round, held_out, kind = defaultdict(list), list[_Scored](), min(len(study.labels), 3)
    for each in summaries:
        if not (receipt := each.receipt) or receipt.evaluation != evaluation or (each.plain and each.fault):
            continue
        if min(receipt.binning.labels, 3) == kind and (own := _scored(study, receipt, each.cells)).labels:
            by_round[each.round].append(own)
            held_out += [own] * each.held_out
    rounds = {round: Scores(study, own) for round, own in by_round.items()}
    scored = [each for own in by_round.values() for each in own]
    final, overall = Scores(study, held_out), (whole := Scores(study, scored)).json()
    leading = next(overall[key] for key in ("auc", "c_index", "r2") if key in overall)
    return {
        "share": evaluation.share,
        "evaluation": evaluation.model_dump(mode="json"),
        "note": NOT_YET if not scored else None if leading["conclusive"] else TOO_NOISY,
        "labels": list(whole.labels),
        **overall,
        **({"validation": {"models": final.models, **final.json()}} if final.models else {}),
        "rounds": [
            {"round": round, "sites": sorted(each.sites), "models": each.models, **each.json()}
            for round, each in rounds.items()
        ],
        "subgroups": [
            {"column": column, "group": group, **Scores(study, scored, index).json()}
            for index, (column, group) in enumerate(evaluation.groups(study.data), 1)
        ],
    }, rounds
