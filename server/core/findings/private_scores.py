"""The sites' histograms as scores: overall, by round and by subgroup."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpvger.studies.evaluation import Evaluation
from dpvger.studies.study import Study
from server.core.findings.estimates import Bootstrap, Json, Tally, no_scores
from server.core.findings.summaries import Summary

NOT_YET = (
    "No site has scored a batch yet. A site scores with a model that it already holds, so nothing is scored "
    "in the first release or sum, by a site that refuses, or for a label that the model has not met."
)
TOO_NOISY = (
    "The noise is too large for the AUC to say anything. More records, fewer releases, a secure sum, fewer "
    "subgroups or a larger `evaluation.share` would help."
)


@dataclass(frozen=True)
class ScoredRound:
    """`labels` are those that were scored, and `models` the SHA-256 of each model that was."""

    round: int
    sites: frozenset[str]
    labels: tuple[str, ...]
    models: list[str]
    bootstrap: Bootstrap


class PrivateScores:
    """Takes the histograms that have this study's layout, and in them the labels that the model had met."""

    def __init__(self, study: Study, evaluation: Evaluation, summaries: Sequence[Summary]) -> None:
        self._study, self._evaluation, two = study, evaluation, len(study.labels) == 2
        self._summaries = [
            each
            for each in summaries
            if each.receipt and each.receipt.evaluation == evaluation and not (each.plain and each.fault)
            if (each.receipt.binning.labels == 2) == two and self._labels([each])
        ]
        by_round = defaultdict(list)
        for each in self._summaries:
            by_round[each.round].append(each)
        self.rounds = [
            ScoredRound(
                round,
                frozenset(site for each in own if each.receipt for site in each.receipt.sites),
                self._labels(own),
                sorted({each.receipt.binning.model for each in own if each.receipt}),
                self._bootstrap(own),
            )
            for round, own in sorted(by_round.items())
        ]

    def _labels(self, summaries: Sequence[Summary]) -> tuple[str, ...]:
        met = {
            it for each in summaries if each.receipt for it in each.receipt.binning.known if it in each.cells
        }
        return tuple(label for label in self._study.labels if label in met)

    def _bootstrap(self, summaries: Sequence[Summary], group: int = 0) -> Bootstrap:
        tallies, labels = [], self._study.labels
        for each in summaries:
            assert each.receipt is not None
            shape, met = self._evaluation.shape(self._study.data, len(labels))[1:], self._labels([each])
            cells = np.array(
                [each.cells[it][group] if it in met else np.zeros(shape) for it in labels], float
            )
            variance = np.isin(labels, met) * each.receipt.mechanism.sigma**2
            tallies.append(Tally(each.receipt.binning, cells, variance))
        return Bootstrap(tallies)

    def results(self) -> Json:
        """As results.json has them."""
        summaries, groups = self._summaries, self._evaluation.groups(self._study.data)
        overall = self._bootstrap(summaries).scores() if summaries else no_scores()
        return {
            "share": self._evaluation.share,
            "evaluation": self._evaluation.model_dump(mode="json"),
            "note": NOT_YET if not summaries else None if overall["auc"]["conclusive"] else TOO_NOISY,
            "labels": list(self._labels(summaries)),
            **overall,
            "rounds": [
                {
                    "round": each.round,
                    "sites": sorted(each.sites),
                    "models": each.models,
                    **each.bootstrap.scores(),
                }
                for each in self.rounds
            ],
            "subgroups": [
                {"column": column, "group": group}
                | (self._bootstrap(summaries, index).scores() if summaries else no_scores())
                for index, (column, group) in enumerate(groups, 1)
            ],
        }
