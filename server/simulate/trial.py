"""A simulation cut down to its outcome. The model is a function of the library, so it is trained once."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.errors import InputError
from dpvger.estimate.pool import Replay, recent_replay
from dpvger.learning.training import train_model
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.measure.settings import split_for
from dpvger.release import Release, parse_release
from server.core.results import Json
from server.core.scoring import Scorer
from server.scenarios.batches import Batch, batches_of
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.simulate.trial_sums import TrialSums


def releases_of(scenario: Scenario, stream: Stream, reproducible: bool = False) -> Iterator[Release]:
    """The plain releases and the opened sums, as they come about."""
    sums, batches = TrialSums(scenario, stream.study, reproducible), defaultdict(list)
    for batch in batches_of(scenario, stream.arrivals):
        batches[batch.round].append(batch)
    trained, holding = False, set[str]()
    for round in range(1, len(scenario.rounds) + 1):
        online = {site.name for site in scenario.sites if round not in site.offline}
        for batch in batches[round]:
            stopping.check()
            job = job_of(batch, stream, scenario.seed, reproducible)
            job = _paying_for_scores(job, scenario) if scenario.evaluation and batch.site in holding else job
            if batch.site in sums.hints:
                sums.fold(job)
            else:
                trained |= batch.site in online
                yield parse_release(fit_batch(job, CPU), "the new release")
        for release in sums.end_round(round):
            trained = True
            yield release
        holding |= online if trained else set()


def _paying_for_scores(job: FitJob, scenario: Scenario) -> FitJob:
    """A site that holds a model leaves the generator less of its budget. A trial scores no model."""
    plan, site = job.plan, next(each for each in scenario.sites if each.name == job.plan.site)
    if scenario.aggregation and scenario.policy(site).joins_sums:
        plan = plan.model_copy(update={"evaluation": scenario.evaluation})
    elif scenario.evaluation and site.evaluation:
        split = split_for(plan.generator, plan.budget, scenario.evaluation, len(plan.study.labels))
        plan = plan.model_copy(update={"budget": split.generator})
    return replace(job, plan=plan)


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
    replay, kept = Replay(stream.study), list[Release]()
    for release in releases_of(scenario, stream):
        if release.header.round > until:
            break
        replay.add(release)
        kept += [release] if scenario.half_life else []
    if not replay.labels and until == math.inf:
        raise InputError("sites: no sum reaches the server. Take the last round out of a site's `offline`.")
    if scenario.half_life and kept:
        return recent_replay(stream.study, [each.header for each in kept], kept, scenario.half_life)
    return replay


def seen_labels(scenario: Scenario) -> tuple[str, ...]:
    """The labels on which a run is scored."""
    return scenario.timetable.declared(1, len(scenario.rounds), tuple(scenario.data.labels))


def final_scores(scenario: Scenario, stream: Stream) -> Json:
    model = train_model(replay_of(scenario, stream), scenario.classifier, scenario.seed, CPU)
    return Scorer(stream.study, stream.test).score(model, seen_labels(scenario))
