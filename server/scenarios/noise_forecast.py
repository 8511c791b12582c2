"""Which labels would drown in noise, from expected sizes and settings alone. Nothing is fitted."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from dpvger.base.console import say
from dpvger.generators.gaussian import MAX_NOISE_RATIO, noise_ratio
from dpvger.studies.study import Study
from server.report.figures import counted
from server.scenarios.arrivals import declared
from server.scenarios.batches import first_rows, windows
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.scenarios.variants import with_epsilon, with_release_every

EPSILONS = (0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)  # A remedy never asks for more than the last.
MOST_NAMED = 8


def noise_ratios(scenario: Scenario, study: Study, totals: Mapping[str, float]) -> dict[str, float]:
    """The noise in each label's pooled mean, if its total is spread by the sites' shares and its rounds.

    The server weights releases by their precision, so precisions add. Labels that never arrive are left out.
    """
    arrived = declared(scenario).cumsum(0)  # By round and label: the rounds so far that declare the label.
    precision = np.zeros(len(study.labels))  # For a total of one record.
    shares = np.array(scenario.shares) / (sum(scenario.shares) or 1)
    for site, share in zip(scenario.sites, shares, strict=True):
        per_record = noise_ratio(study, scenario.policy(site).privacy, 1)
        for window in windows(scenario, site):
            part = (arrived[window.last] - arrived[window.first - 1]) / arrived[-1].clip(min=1)
            precision += (share * part / per_record) ** 2
    return {
        label: 1 / (totals[label] * math.sqrt(own)) if totals[label] * own else math.inf
        for label, own, rounds in zip(study.labels, precision.tolist(), arrived[-1], strict=True)
        if rounds and label in totals
    }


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
    remedies.append("under data.labels, merge a rare label with another, or leave it out")
    return "\n".join([*lines, "What to change:", *(f"  - {remedy}" for remedy in remedies)])


def _remedies(scenario: Scenario, study: Study, totals: Mapping[str, float]) -> list[str]:
    remedies, last = [], len(scenario.rounds)
    paces = sorted({*range(2, min(last, 12)), *(math.ceil(last / parts) for parts in (1, 2, 4, 8))})
    if pace := next(
        (n for n in paces if not too_noisy(with_release_every(scenario, n), study, totals)), None
    ):
        remedies.append(f"set release_every and retention to {pace} at every site, to keep records longer")
    if epsilon := next(
        (e for e in EPSILONS if not too_noisy(with_epsilon(scenario, e), study, totals)), None
    ):
        remedies.append(f"set privacy.epsilon to {epsilon:g} at every site, which weakens privacy")
    if len(scenario.sites) > 1:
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
