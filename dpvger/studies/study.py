"""The public facts that all parties agree on."""

import hashlib
import json
from collections.abc import Iterable
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from dpvger.base.files import Array
from dpvger.base.settings import Name, Settings, problem_at
from dpvger.errors import suggest
from dpvger.studies.encoder_settings import EncoderSettings
from dpvger.studies.schema import Schema


def _as_threshold(given: Any) -> Any:
    for probability in given.values() if isinstance(given, dict) and len(given) == 1 else [given]:
        try:
            if given is None or 0 < float(probability) < 1:
                return given
        except (TypeError, ValueError):
            break
    raise ValueError("should be a probability between 0 and 1, as in 0.2, or one label's, as in {dead: 0.2}.")


Threshold = Annotated[float | dict[str, float] | None, BeforeValidator(_as_threshold)]


class Study(Settings):
    """A name, a schema with its labels, and an encoder. Releases and models belong to one study.

    Attributes:
        name: Its name, which must be safe as that of a folder.
        data: The keys under a scenario's `data` that describe a record: `labels`, `columns` or `image`, ...
        encoder: A kind's name, or its keys with `kind`.
        positive: The label that sensitivity, calibration, odds ratios and reasons are about. By default it
            is the threshold's label, or else the second of two.
        threshold: The probability from which a label is predicted, as in `{"dead": 0.2}`. A bare number is
            for the positive label. Without it, the most probable label is predicted.
    """

    name: Name
    data: Schema
    encoder: EncoderSettings
    positive: str | None = None
    threshold: Threshold = None

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        for key in ("positive", "threshold"):
            if self.data.outcome and getattr(self, key) is not None:
                raise problem_at(key, "is for a study of labels, not for `data.outcome`. Remove it.")
        if self.positive is not None and self.positive not in self.labels:
            remedy = suggest(self.positive, self.labels)
            raise problem_at("positive", f"{self.positive!r} is not one of the labels. {remedy}")
        if isinstance(self.threshold, float) and self.positive is not None:
            self.__dict__["threshold"] = {self.positive: self.threshold}
        if isinstance(self.threshold, float) and len(self.labels) > 2:
            example = f"{{{self.labels[-1]}: {self.threshold:g}}}"
            raise problem_at(
                "threshold", f"needs a label, as there are more than two. Write, say, {example}."
            )
        for label in set(self.cutoff or ()) - set(self.labels):
            raise problem_at(
                "threshold", f"{label!r} is not one of the labels. {suggest(label, self.labels)}"
            )
        if self.positive not in (None, self.outcome):
            raise problem_at(
                "threshold", f"is for {self.outcome!r}, but `positive` is {self.positive!r}. Name one label."
            )
        return self

    @model_validator(mode="after")
    def _encoder_suits_data(self) -> Self:
        kind = self.encoder.kind
        try:
            self.__dict__["data"] = self.encoder.suited(self.data)
        except ValueError as error:
            raise problem_at("encoder", str(error)) from None
        if self.data.outcome and kind != "curves":
            raise problem_at("encoder", f"{kind} is for labels. For `data.outcome`, use curves.")
        if self.encoder.reads == "table":
            if self.data.image or not self.data.columns:
                raise problem_at("encoder", f"{kind} needs `data.columns`. For images, use gradients.")
        elif self.data.columns:
            raise problem_at("encoder", f"{kind} is for images. For columns, use curves.")
        elif self.data.image is None:
            raise problem_at("data.image", "is missing. Add the size, as in {height: 28, width: 28}.")
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.data.labels)

    def positions(self, labels: Iterable[str]) -> Array:
        return np.array([self.labels.index(each) for each in labels], np.int64)

    @property
    def cutoff(self) -> dict[str, float] | None:
        """`threshold`, under its label."""
        return {self.labels[1]: self.threshold} if isinstance(self.threshold, float) else self.threshold

    @property
    def outcome(self) -> str | None:
        """The threshold's label, or `positive`, or the second of two labels. No count has a say in it."""
        if self.cutoff:
            return next(iter(self.cutoff))
        return self.labels[1] if self.positive is None and len(self.labels) == 2 else self.positive

    def meaning(self) -> dict[str, Any]:
        """What fixes the meaning of a vector. Labels are left out, as they may be appended mid-study."""
        return {"data": self.data.meaning(), "encoder": self.encoder.model_dump(mode="json")}

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.meaning(), sort_keys=True).encode()).hexdigest()

    def terms(self) -> dict[str, Any]:
        """What two parties compare, as JSON values. See `disagreement`."""
        labels = [[name, sorted(values)] for name, values in self.data.labels.items()]
        return {"name": self.name, **self.meaning(), "labels": labels}


def disagreement(ours: dict[str, Any], theirs: Any) -> str | None:
    """The first field in which two studies' terms differ. One list of labels may extend the other."""
    if not isinstance(theirs, dict) or not isinstance(theirs.get("labels"), list):
        return "labels"
    shared = min(len(ours["labels"]), len(theirs["labels"]))
    ours, theirs = ({**terms, "labels": terms["labels"][:shared]} for terms in (ours, theirs))
    return first_difference(ours, theirs)


def first_difference(ours: Any, theirs: Any, place: str = "") -> str | None:
    """The dotted key at which two JSON values first differ."""
    if not isinstance(ours, dict) or not isinstance(theirs, dict):
        return None if ours == theirs else place
    for key in {**ours, **theirs}:
        if found := first_difference(ours.get(key), theirs.get(key), f"{place}.{key}" if place else key):
            return found
    return None


Text = Annotated[str | None, Field(max_length=5000)]


class Card(Settings):
    """Plain text for the report. It is in no study's terms or releases, so it can change at any time."""

    objective: Text = None
    use: Text = None
    inequalities: Text = None
    data: Text = None
    setting: Text = None
    participants: Text = None
    preparation: Text = None
    outcome: Text = None
    predictors: Text = None
    sample_size: Text = None
    missing_values: Text = None
    threshold: Text = None
    differences: Text = None
    fairness: Text = None
    updating: Text = None
    interpretation: Text = None
    limits: Text = None
    next_steps: Text = None
    ethics: Text = None
    funding: Text = None
    conflicts: Text = None
    protocol: Text = None
    sharing: Text = None
    code: Text = None
    involvement: Text = None
