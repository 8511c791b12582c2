"""Which labels would drown in noise, from expected sizes and settings alone. Nothing is fitted."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dpvger.base.console import say
from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.estimate.sums import unhinted_noise
from dpvger.measure.gaussian import MAX_NOISE_RATIO, noise_ratio
from dpvger.measure.table import STEP_SHARE, has_cohort
from dpvger.models.scores import Z
from dpvger.models.steps import INFORMATION_SHARE, is_stepped
from dpvger.privacy.accounting import gaussian_mu
from dpvger.privacy.budget import Budget
from dpvger.secagg.masks import noise_part
from dpvger.studies.study import Study
from server.report.figures import counted
from server.scenarios.arrivals import declared, first_rows
from server.scenarios.scenario import (
    Scenario,
    Window,
    summing_sites,
    with_epsilon,
    with_release_every,
    with_sum,
)
from server.scenarios.sources import Stream

EPSILONS = (0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)  # A remedy never asks for more than the last.
MOST_NAMED = 8


def noise_ratios(scenario: Scenario, study: Study, totals: Mapping[str, float]) -> dict[str, float]:
    """The noise in each label's pooled mean, if its total is spread by the sites' shares and its rounds.

    The server weights releases by their precision, so precisions add. Labels that never arrive are left out.
    """
    budgets, precision = (
        {scenario.policy(site).privacy for site in scenario.sites},
        np.zeros(len(study.labels)),
    )
    noises = {budget: (noise_ratio(study, budget, 1), unhinted_noise(study, budget)) for budget in budgets}
    for part, budget, doses, hinted in _releases(scenario):
        precision += (part / np.where(hinted, *noises[budget])) ** 2 / doses
    return {
        label: 1 / (totals[label] * math.sqrt(own)) if totals[label] * own else math.inf
        for label, own, arrives in zip(
            study.labels, precision.tolist(), declared(scenario).sum(0), strict=True
        )
        if arrives and label in totals
    }


def interval_widths(
    scenario: Scenario, study: Study, totals: Mapping[str, float]
) -> tuple[float, float] | None:
    """For a flag that half of the patients have, the factor from its odds ratio to its interval's ends: with
    privacy, and without. It is of the rarest label against the commonest, and None if there is no interval.

    Whitened terms each have a variance of 1, so the noise in a score's entry grows with their number.
    """
    counts = np.array([totals.get(label, 0) for label in study.labels])
    if study.data.outcome or not (has_cohort(study) and is_stepped(study) and counts.all()):
        return None
    ends = [*counts.argsort()[[0, -1]]]
    terms = 1 + sum(len(block.terms) - block.flagged for block in blocks_of(study).values())
    noise = (len(counts) - 1) * terms / STEP_SHARE / (1 - INFORMATION_SHARE)
    whole, private = 1 / (1 / counts[ends]).sum(), 1e-9
    for part, budget, doses, _ in _releases(scenario):
        own = whole * part[ends].mean()
        private += own**2 / (own + noise * doses / gaussian_mu(budget.epsilon, budget.delta) ** 2)
    return math.exp(min(2 * Z / math.sqrt(private), 20)), math.exp(min(2 * Z / math.sqrt(whole), 20))


def _releases(scenario: Scenario) -> Iterator[tuple[Array, Budget, float, Array | bool]]:
    """Each plain release and each sum: its part of each label's records, its budget, its doses of noise, and
    whether it can fit its clipping to the records.
    """
    arrived = declared(scenario).cumsum(0)  # By round and label: the rounds so far that declare the label.
    budgets = {site.name: scenario.policy(site).privacy for site in scenario.sites}
    shares = dict(zip(budgets, np.array(scenario.shares) / (sum(scenario.shares) or 1), strict=True))

    def part(site: str, window: Window) -> Array:
        rounds = arrived[window.last] - arrived[window.first - 1]
        return np.asarray(shares[site] * rounds / arrived[-1].clip(min=1))

    summing = {site.name for site in summing_sites(scenario)}
    sums: defaultdict[tuple[int, Budget], list[Array]] = defaultdict(list)
    for site in scenario.sites:
        for window in scenario.windows(site, shares=True):
            if site.name in summing:
                sums[window.due, budgets[site.name]].append(part(site.name, window))
            else:
                yield part(site.name, window), budgets[site.name], 1, True
    for (due, budget), parts in sums.items():
        assert scenario.aggregation is not None
        unsure = scenario.aggregation.colluders, scenario.aggregation.tolerated(len(summing))
        variance = len(parts) * noise_part(len(parts), *unsure)
        hinted = arrived[max((earlier for earlier, _ in sums if earlier < due), default=0)] > 0
        yield np.sum(parts, 0), budget, variance, hinted


def too_noisy(scenario: Scenario, study: Study, totals: Mapping[str, float]) -> dict[str, float]:
    """The worst first."""
    ratios = sorted(noise_ratios(scenario, study, totals).items(), key=lambda pair: -pair[1])
    return {label: ratio for label, ratio in ratios if ratio > MAX_NOISE_RATIO}


def warning(scenario: Scenario, study: Study, totals: Mapping[str, float]) -> str | None:
    """Names the labels that drown, and the changes that would each save them."""
    if not (ratios := too_noisy(scenario, study, totals)):
        return None
    lines = [f"Warning: {counted(len(ratios), 'label')} would drown in noise."]
    for label, ratio in list(ratios.items())[:MOST_NAMED]:
        if math.isinf(ratio):
            lines.append(f"  {label!r}: no record of it is expected to reach the server in a release.")
        else:
            needed = math.ceil(totals[label] * ratio / MAX_NOISE_RATIO)
            lines.append(
                f"  {label!r}: about {totals[label]:,.0f} records are expected, and it needs {needed:,}."
            )
    if len(ratios) > MOST_NAMED:
        lines.append(f"  and {len(ratios) - MOST_NAMED} more, with less noise than these.")
    savable = {label: totals[label] for label, ratio in ratios.items() if math.isfinite(ratio)}
    remedies = _remedies(scenario, study, savable) if savable else []
    if len(savable) < len(ratios):
        remedies.append("see with `dpvger simulate --check` where the rows are lost, and check `offline`")
    if not study.data.outcome:
        remedies.append("under data.labels, merge a rare label with another, or leave it out")
    return "\n".join([*lines, "What to change:", *(f"  - {remedy}" for remedy in remedies)])


def _remedies(scenario: Scenario, study: Study, totals: Mapping[str, float]) -> list[str]:
    remedies, last = [], len(scenario.rounds)
    paces = sorted({*range(2, min(last, 12)), *(math.ceil(last / parts) for parts in (1, 2, 4, 8))})

    def least(values: Iterable[float], vary: Callable[[Scenario, Any], Scenario]) -> float | None:
        return next((each for each in values if not too_noisy(vary(scenario, each), study, totals)), None)

    if every := least(sorted({1, *paces}), lambda it, rounds: with_sum(it, every=rounds)):
        remedies.append(
            f"set aggregation.every to {every}, which keeps no record longer but updates the model less often"
            if scenario.aggregation
            else f"set aggregation: {{kind: secure, colluders: 1, every: {every}}}, a secure sum that trusts "
            "all other sites but one"
        )
    plain = len(scenario.sites) - len(summing_sites(scenario))
    if plain and (pace := least(paces, with_release_every)):
        remedies.append(f"set release_every and retention to {pace} at every site, to keep records longer")
    if epsilon := least(EPSILONS, with_epsilon):
        remedies.append(f"set privacy.epsilon to {epsilon:g} at every site, which weakens privacy")
    if plain > 1:
        remedies.append("join small sites that may share records, as every release adds its own noise")
    if len(scenario.rounds) > 1 and declared(scenario)[1:].all():
        remedies.append("declare a label only in the rounds in which it is known to arrive")
    return [*remedies, "collect the records that are needed"]


def totals_of(scenario: Scenario, stream: Stream) -> dict[str, float]:
    """A simulation takes each label's total as known beforehand. It reaches the screen, and no release."""
    arrivals = stream.arrivals
    rows = np.concatenate([first_rows(arrivals, site) for site in range(len(scenario.sites))])
    counts = Counter(arrivals.records.labels[rows].tolist())
    return {label: counts[index] for index, label in enumerate(stream.study.labels)}


def warn_of_noise(scenario: Scenario, stream: Stream) -> None:
    if text := warning(scenario, stream.study, totals_of(scenario, stream)):
        say(text)
