"""Predictions for a place whose labels are more or less common than the consortium's. It costs no privacy."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from dpvger.errors import InputError, suggest
from dpvger.learning.model import Model
from dpvger.release import Header

SCALE = 10**9
LEAST_SHARE = 1e-6
USUAL_DEPARTURE = 0.7  # A site's count of a label is expected within this share of the usual one.


def following(
    model: Model, given: Sequence[str] | None, site: str | None, headers: Iterable[Header]
) -> Model:
    """With the prevalence in a site's `headers`, and then with the shares that are `given`."""
    if site is not None:
        model = with_prevalence(model, own_prevalence(model, headers, site))
    return with_prevalence(model, parse_prevalence(given)) if given else model


def with_prevalence(model: Model, shares: Mapping[str, float]) -> Model:
    """Labels that `shares` leaves out divide the rest as they do in the model."""
    for label, share in shares.items():
        if label not in model.counts:
            raise InputError(
                f"prevalence: the model knows no label {label!r}. {suggest(label, model.counts)}"
            )
        if not 0 < share < 1:
            raise InputError(
                f"prevalence: {share:g} for {label} is no share. Give one between 0 and 1, as 0.2."
            )
    rest, others = (
        1 - math.fsum(shares.values()),
        sum(n for it, n in model.counts.items() if it not in shares),
    )
    if rest <= 0 if others else abs(rest) > 0.01:
        remedy = "Leave some for the other labels." if others else "Make them add up to 1, or leave one out."
        raise InputError(f"prevalence: the shares add up to {1 - rest:g}. {remedy}")
    wanted = {it: shares[it] if it in shares else rest * count / others for it, count in model.counts.items()}
    return replace(model, counts={label: max(round(share * SCALE), 1) for label, share in wanted.items()})


def parse_prevalence(given: Sequence[str]) -> dict[str, float]:
    """Each is LABEL=SHARE, with a share such as 0.2 or 20%."""
    shares = {}
    for text in given:
        label, _, number = (part.strip() for part in text.rpartition("="))
        try:
            if not label or label in shares:
                raise ValueError
            shares[label] = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            raise InputError(
                f"--prevalence {text}: is not understood. Give each label once, as in --prevalence dead=0.2."
            ) from None
    return shares


def own_prevalence(model: Model, headers: Iterable[Header], site: str) -> dict[str, float]:
    """From the noisy counts of a site's plain releases, drawn to the model's as far as they are unsure."""
    counts, noises = dict.fromkeys(model.counts, 0.0), dict.fromkeys(model.counts, 1.0)
    for header in headers:
        for label in header.labels.keys() & counts.keys():
            entry = header.labels[label]
            counts[label] += entry.count
            noises[label] += sum(each.sigma**2 for each in entry.mechanisms if each.name == "count")
    if (total := sum(counts.values())) <= 2 * math.sqrt(sum(noises.values())):
        raise InputError(
            f"{site}: has no plain release whose counts stand out from their noise, and a secure sum gives "
            "no site's own. Give the figure instead, as in --prevalence LABEL=0.2."
        )
    sizes = {}
    for label, count in counts.items():
        usual = total * model.counts[label] / sum(model.counts.values())
        prior = (USUAL_DEPARTURE * max(usual, count)) ** 2
        sizes[label] = usual + (max(count, 0) - usual) * prior / (prior + noises[label] + usual)
    return {label: max(size / sum(sizes.values()), LEAST_SHARE) for label, size in sizes.items()}
