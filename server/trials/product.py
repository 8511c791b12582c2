"""A simulation cut down to its outcome. The model is a function of the library, so it is trained once."""

import math
from collections import defaultdict
from collections.abc import Iterator

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.errors import InputError
from dpvger.fitting.batch import fit_batch
from dpvger.fitting.job import FitJob, Plan
from dpvger.learning.replay import Replay
from dpvger.learning.training import train_model
from dpvger.release import Release, parse_release
from server.core.results import Json
from server.core.scoring import Scorer
from server.scenarios.batches import Batch, batches_of
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.trials.sums import TrialSums


def releases_of(scenario: Scenario, stream: Stream, reproducible: bool = False) -> Iterator[Release]:
    """The plain releases and the opened sums, as they come about."""
    sums, batches = TrialSums(scenario, stream.study, reproducible), defaultdict(list)
    for batch in batches_of(scenario, stream.arrivals):
        batches[batch.round].append(batch)
    for round in range(1, len(scenario.rounds) + 1):
        for batch in batches[round]:
            stopping.check()
            job = job_of(batch, stream, scenario.seed, reproducible)
            if batch.site in sums.hints:
                sums.fold(job)
            else:
                yield parse_release(fit_batch(job, CPU), "the new release")
        yield from sums.end_round(round)


def job_of(batch: Batch, stream: Stream, seed: int, reproducible: bool = False) -> FitJob:
    plan = Plan(
        study=stream.study,
        site=batch.site,
        round=batch.round,
        labels=batch.labels,
        budget=batch.budget,
        generator=batch.generator,
        seed=seed,
        reproducible=reproducible,
    )
    public = stream.public if batch.generator.uses_public_data else None
    return FitJob(plan, stream.arrivals.records.take(batch.rows), public)


def replay_of(scenario: Scenario, stream: Stream, until: float = math.inf) -> Replay:
    """All that the sites release up to a round, with fresh secret noise."""
    replay = Replay(stream.study)
    for release in releases_of(scenario, stream):
        if release.header.round > until:
            break
        replay.add(release)
    if not replay.labels and until == math.inf:
        raise InputError("sites: no sum reaches the server. Take the last round out of a site's `offline`.")
    return replay


def seen_labels(scenario: Scenario) -> tuple[str, ...]:
    """The labels on which a run is scored."""
    return scenario.timetable.declared(1, len(scenario.rounds), tuple(scenario.data.labels))


def final_scores(scenario: Scenario, stream: Stream) -> Json:
    model = train_model(replay_of(scenario, stream), scenario.classifier, scenario.seed, CPU)
    return Scorer(stream.study, stream.test).score(model, seen_labels(scenario))
