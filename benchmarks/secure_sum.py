"""The secure sum: its accuracy beside one site's, and a site's cost.

python -m benchmarks.secure_sum accuracy [--runs 3] [--only SETTING]... [--validation]
python -m benchmarks.secure_sum cost
"""

import time
from collections.abc import Callable
from statistics import mean
from typing import Any

from benchmarks.results import record
from benchmarks.trials import Setting, Trial
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.errors import InputError, suggest
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.secagg.masks import neighbours, noise_part, public_of
from dpvger.secagg.messages import Call, Fold, Roster
from dpvger.secagg.share import MOST_STORED, new_key, parse_term
from dpvger.studies.calendar import Aggregation
from server.scenarios.scenario import find_scenario, load_scenario

TARGETS = {"mnist-20": (0.977, 0.983), "mnist-100": (0.977, 0.983), "fashion_mnist-20": (0.84, 0.865)}
GAP = 0.005


def _twelve_rounds(source: str, sites: int, every: int, target: float = 0) -> Setting:
    """One site sends plain releases, as often as many sites would open a sum."""
    changes = {"data": {"source": source}, "rounds": 12}
    if sites == 1:
        changes["sites"] = [{"name": "alone", "retention": every, "release_every": every}]
    else:
        changes |= {"sites": sites, "aggregation": {"kind": "secure", "colluders": 1, "every": every}}
    return Setting("three_hospitals", target, changes)


def _stroke(every: int, alone: bool = False) -> Setting:
    changes = {"aggregation": {"kind": "secure", "colluders": 1, "every": every}}
    if alone:
        countries = [
            value for site in load_scenario(find_scenario("stroke_countries")).sites for value in site.takes
        ]
        site = {"name": "alone", "values": countries, "retention": every, "release_every": every}
        changes = {"aggregation": None, "sites": [site]}
    return Setting("stroke_countries", 0, changes, "auc")


def _pairs() -> dict[str, tuple[Setting, Setting]]:
    """Many sites in a sum, and one site with the same records and calendar."""
    pairs = {f"stroke-36-every-{every}": (_stroke(every), _stroke(every, alone=True)) for every in (1, 6)}
    for name, targets in TARGETS.items():
        source, sites = name.split("-")
        for every, target in zip((1, 12), targets, strict=True):
            many = _twelve_rounds(source, int(sites), every, target)
            pairs[f"{name}-every-{every}"] = (many, _twelve_rounds(source, 1, every))
    return pairs


def accuracy(runs: int = 3, only: list[str] | None = None, validation: bool = False) -> None:
    """With real keys and masks, and fresh noise in every run. Each setting is shown as it finishes."""
    pairs, known = _pairs(), {}
    for name in only or ():
        if name not in pairs:
            raise InputError(f"--only: {name!r} is not a setting. {suggest(name, pairs)}")

    def scores(setting: Setting) -> list[float]:
        if repr(setting) not in known:
            trial = Trial(setting, validation)
            known[repr(setting)] = [trial.run(seed)[setting.figure] for seed in range(runs)]
        return known[repr(setting)]

    for name in only or pairs:
        start, (many, one) = time.process_time(), map(scores, pairs[name])
        record("sum-accuracy", name, mean(many), mean(one))
        target, gap = pairs[name][0].target, mean(one) - mean(many)
        console.show(
            f"{name}: {_spread(many)}, one site {_spread(one)}. Target {target or 'none'}: "
            f"{_verdict(mean(many) >= target)}; within {GAP} of one site: {_verdict(gap <= GAP)}. "
            f"{time.process_time() - start:.0f} CPU seconds."
        )


def _spread(values: list[float]) -> str:
    return f"{mean(values):.4f} ({min(values):.4f} to {max(values):.4f})"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def cost(repeats: int = 3) -> None:
    """One site's CPU time and bytes for one sum of 250 digits. With all but one colluding, all pairs mask."""
    trial = Trial(_twelve_rounds("mnist", 20, 1))
    scenario, study = trial.scenario, trial.stream.study
    settings = {"labels": study.labels, "budget": scenario.privacy, "generator": scenario.generator}
    job = FitJob(Plan(study=study, site="hospital0", round=1, **settings), trial.stream.arrivals.at(0, 1))
    plain, seconds = _quickest(repeats, lambda: fit_batch(job, CPU))
    console.show(f"A plain release of the same batch: {seconds:.3f} CPU seconds, {len(plain):,} bytes.")
    rows = [
        _cost(job, sites, colluders, repeats) for sites in (10, 100, 1000) for colluders in (1, sites - 1)
    ]
    for ring, pairs in zip(rows[::2], rows[1::2], strict=True):
        record("share", str(ring[0]), ring[6] / 1e6, ring[5] / seconds, pairs[5] / seconds)
    heads = [
        "Sites",
        "Colluders",
        "Masks",
        "Fold, s",
        "Mask, s",
        "Both / plain",
        "Bytes sent",
        "Roster's bytes",
    ]
    console.show_table(
        heads, ([*row[:5], f"{row[5] / seconds:.1f}", *map("{:,}".format, row[6:])] for row in rows)
    )


def _cost(job: FitJob, sites: int, colluders: int, repeats: int) -> list:
    losses = Aggregation(kind="secure", colluders=colluders).tolerated(sites)
    keys = {name: new_key() for name in [job.plan.site, *(f"hospital{n}" for n in range(1, sites))]}
    plan = job.plan.model_copy(
        update={"fold": Fold(part=min(noise_part(sites, colluders, losses), MOST_STORED))}
    )
    (layout, words), folding = _quickest(
        repeats, lambda: parse_term(fit_batch(FitJob(plan, job.records), CPU))
    )
    participants = {name: public_of(key) for name, key in keys.items()}
    share = plan.new_share(1, colluders, layout, None).with_keys(participants, losses)
    offer = share.offer(1)
    nonces = {name: public_of(new_key()) for name in keys} | {plan.site: offer.nonce}
    roster = Roster(round=1, agreement=offer.agreement, members=nonces)

    def both_passes() -> bytes:
        (_, first), remainder = share.mask(words, roster, keys[plan.site], participants)
        return first + remainder.answer(Call(roster=roster.digest, final=True), participants)[1].to_bytes()

    sent, masking = _quickest(repeats, both_passes)
    masks, sizes = len(neighbours(0, sites, colluders + losses)), (len(sent), len(roster.model_dump_json()))
    return [sites, colluders, masks, f"{folding:.3f}", f"{masking:.3f}", folding + masking, *sizes]


def _quickest(repeats: int, work: Callable[[], Any]) -> tuple[Any, float]:
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return result, min(seconds)


if __name__ == "__main__":
    console.run(accuracy, cost)
