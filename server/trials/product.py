"""A simulation cut down to its outcome. The model is a function of the library, so it is trained once."""

import math
from collections.abc import Iterator

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.fitting.batch import fit_batch
from dpvger.fitting.job import FitJob, Plan
from dpvger.learning.replay import Replay
from dpvger.learning.training import train_model
from dpvger.release import Release, parse_release
from server.core.results import Json
from server.core.scoring import Scorer
from server.scenarios.batches import batches_of
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream


def releases_of(scenario: Scenario, stream: Stream, reproducible: bool = False) -> Iterator[Release]:
    for batch in batches_of(scenario, stream.arrivals):
        stopping.check()
        plan = Plan(
            study=stream.study,
            site=batch.site,
            round=batch.round,
            labels=batch.labels,
            budget=batch.budget,
            generator=batch.generator,
            seed=scenario.seed,
            reproducible=reproducible,
        )
        public = stream.public if batch.generator.uses_public_data else None
        job = FitJob(plan, stream.arrivals.records.take(batch.rows), public)
        yield parse_release(fit_batch(job, CPU), "the new release")


def replay_of(scenario: Scenario, stream: Stream, until: float = math.inf) -> Replay:
    """All that the sites release up to a round, with fresh secret noise."""
    replay = Replay(stream.study)
    for release in releases_of(scenario, stream):
        if release.header.round > until:
            break
        replay.add(release)
    return replay


def seen_labels(scenario: Scenario) -> tuple[str, ...]:
    """The labels on which a run is scored."""
    return scenario.timetable.declared(1, len(scenario.rounds), tuple(scenario.data.labels))


def final_scores(scenario: Scenario, stream: Stream) -> Json:
    model = train_model(replay_of(scenario, stream), scenario.classifier, scenario.seed, CPU)
    return Scorer(stream.study, stream.test).score(model, seen_labels(scenario))
