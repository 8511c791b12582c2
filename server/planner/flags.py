"""Reads the planner's lists of values."""

import math
from collections.abc import Sequence
from typing import Any

from dpvger.base.yaml_file import validated
from dpvger.errors import InputError, suggest
from dpvger.privacy.budget import Budget
from server.scenarios.scenario import MAX_SITES, Scenario
from server.scenarios.variants import with_encoder

DEFAULT_EPSILONS = "0.1,0.3,1,3"


def sweeps_from(given: dict[str, str | None], scenario: Scenario) -> dict[str, list[Any]]:
    """With no sweep given, epsilon is swept."""
    texts = {key: text for key, text in given.items() if text is not None} or {"epsilon": DEFAULT_EPSILONS}
    return {key: _values(key, text, scenario) for key, text in texts.items()}


def _values(key: str, text: str, scenario: Scenario) -> list[Any]:
    flag = f"--{key.replace('_', '-')} {text}"
    if key == "encoders":
        kinds = dict.fromkeys(text.replace(",", " ").split() or [text])
        return [with_encoder(scenario, kind).encoder.kind for kind in kinds]
    try:
        values = sorted({float(part) for part in text.replace(",", " ").split()})
    except ValueError:
        values = []
    if not values:
        raise InputError(f"{flag}: is not a list of numbers. Write it as in 1,2,4.")
    if key == "epsilon":
        return [validated(Budget, {"epsilon": each, "delta": 1e-6}, flag).epsilon for each in values]
    in_rounds = key in ("release_every", "every")
    most = len(scenario.rounds) if in_rounds else MAX_SITES
    if not all(each.is_integer() and 1 <= each <= most for each in values):
        limit = ", the number of rounds" if in_rounds else ""
        raise InputError(f"{flag}: is out of range. Use whole numbers from 1 to {most:,}{limit}.")
    return [int(each) for each in values]


def totals_from(given: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
    """`LABEL=COUNT` is for one label, and a bare `COUNT` for each label that is not named."""
    named: dict[str, float] = {}
    rest: dict[str, float] = {}
    for text in given:
        label, equals, number = text.rpartition("=")
        try:
            count = float(number.replace(",", ""))
        except ValueError:
            count = math.nan
        if not 0 <= count < 1e12:
            raise InputError(f"--expect {text}: gives no number of records. Write LABEL=COUNT, or COUNT.")
        if not equals:
            rest = dict.fromkeys(labels, count)
        elif (label := label if label in labels else label.strip()) in labels:
            named[label] = count
        else:
            raise InputError(f"--expect {text}: {label!r} is not one of the labels. {suggest(label, labels)}")
    return {**rest, **named}
