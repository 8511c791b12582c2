"""What the releases say of the model and of change: private scores, drift and implausible releases."""

from collections.abc import Iterable

from dpvger.learning.replay import Replay
from dpvger.studies.evaluation import Evaluation
from server.core.findings.columns import Columns
from server.core.findings.drift import alarms
from server.core.findings.estimates import Json
from server.core.findings.plausibility import implausible
from server.core.findings.private_scores import PrivateScores
from server.core.findings.summaries import Summary


def findings_of(replay: Replay, evaluation: Evaluation | None, given: Iterable[Summary]) -> Json:
    """As results.json has them. It is post-processing, and the order of the releases makes no difference."""
    summaries = sorted(given, key=lambda each: (each.round, sorted(each.sites)))
    columns = Columns(replay) if any(each.sums for each in summaries) else None
    scores = evaluation and PrivateScores(replay.study, evaluation, summaries)
    return {
        **({"private_scores": scores.results()} if scores else {}),
        "drift": alarms(summaries, scores.rounds if scores else [], columns),
        "implausible": implausible(summaries, columns),
    }
