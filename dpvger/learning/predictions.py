"""From a file of records to a CSV file of predictions and reasons, at a chosen threshold and prevalence."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from dpvger.base.disk import write_atomically
from dpvger.base.files import Array
from dpvger.base.yaml_file import validated
from dpvger.data.images import arrays, folders
from dpvger.data.notes import Reading, notes_on
from dpvger.data.reading import read_unlabelled
from dpvger.encoders.choice import blocks_of, encoder_of
from dpvger.errors import InputError, suggest
from dpvger.estimate.summaries import count_of
from dpvger.models.classifiers import Regression
from dpvger.models.families import Numbers, family_of
from dpvger.models.model import Model, Prediction
from dpvger.release import Header
from dpvger.studies.schema import Schema, Survival
from dpvger.studies.spelling import inert, name_key
from dpvger.studies.study import Study

LEAST_PUSH = 0.05  # In log odds.
CACHED_ROWS = 2048  # So many are scored once for each column, while the processor's cache holds them.
TITLES = ("pushed_up", "pushed_down")
ENDS = ("risk_low", "risk_high")
SCALE = 10**9
LEAST_SHARE = 1e-6
USUAL_DEPARTURE = 0.7  # A site's count of a label is expected within this share of the usual one.

Answers = dict[str, Iterable[str]]
"""The cells of each column that is written, under its title."""


def with_threshold(model: Model, option: str | None) -> Model:
    """Reads P or LABEL=P. A bare P is for the study's outcome; a LABEL becomes the outcome."""
    if option is None:
        return model
    label, _, threshold = option.rpartition("=")
    keys = {**dict(model.study), "positive": label or model.outcome, "threshold": threshold}
    if label:
        keys |= {"positive": None, "threshold": {label: threshold}}
    return replace(model, study=validated(Study, keys, f"--threshold {option}"))


def write_predictions(
    model: Model, source: Path, out: Path, keep: Sequence[str] = (), reasons: int = 0, at: float | None = None
) -> tuple[int, list[str]]:
    """Writes a row per input row, in order; one that cannot be read keeps its place, with no prediction.

    Returns the number of rows, and notes for the screen, which may name files. Id columns are copied, as
    are the columns in `keep`. Up to so many `reasons` are listed each way. A risk is by the time `at`.
    """
    if reasons and not blocks_of(model.study):
        kind = model.study.encoder.kind
        raise InputError(f"--reasons: the encoder {kind} gives no column an effect of its own. Leave it out.")
    _check_target(source, out)
    schema = model.study.data
    ids = {name_key(name): name for name in reversed((*keep, *_id_columns(schema, source)))}
    reading = read_unlabelled(source, schema, keep, list(reversed(ids.values())))
    notes = notes_on(reading, str(source), dropped="no prediction for")
    if not len(reading.rows) and (len(reading.records) or source.is_dir()):
        raise InputError(" ".join([f"{source}: holds no record that can be read. Check the path.", *notes]))
    for label, threshold in (model.study.cutoff or {}).items():
        notes.append(f"The prediction is {label} wherever its probability is at least {threshold:g}.")
    if isinstance(schema.outcome, Survival):
        notes.append(f"The risk is of the event by the time {at or schema.outcome.horizon:g}.")
        notes += ["The reasons are factors on the hazard."] * bool(reasons)
    elif reasons and not schema.outcome:
        notes.append(f"The reasons are factors on the odds of {model.outcome or 'the predicted label'}.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out.resolve(), _as_csv(model, reading, reasons, at))
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Choose another --out.") from None
    return len(reading.records), notes


def _check_target(source: Path, out: Path) -> None:
    exists = out.exists()
    if out.suffix.lower() not in ("", ".csv", ".txt") or (exists and not (out.is_file() and out.suffix)):
        raise InputError(
            f"{out}: is not a CSV file that predictions may replace or create. Name a .csv file with --out."
        )
    if exists and source.exists() and (out.samefile(source) or source.resolve() in out.resolve().parents):
        raise InputError(f"{out}: is the input, which would be lost. Choose another --out.")
    if out.is_file():
        with out.open("rb") as file:
            first = file.readline(1 << 20)
        if first and not first.decode(errors="replace").rstrip().endswith(
            ("uncertainty", "prediction_high", TITLES[1], ENDS[1])
        ):
            raise InputError(f"{out}: exists, and holds no predictions. Delete it, or choose another --out.")


def _id_columns(schema: Schema, source: Path) -> list[str]:
    if schema.image is None:
        return [name for name in (schema.id, schema.patient, "id") if name]
    in_arrays = source.exists() and arrays.holds_arrays(source)
    return [name for name in (schema.id, schema.patient, "ids") if name] if in_arrays else [folders.FILE]


def _as_csv(model: Model, reading: Reading, reasons: int, at: float | None) -> bytes:
    values, good = reading.records.values, np.zeros(len(reading.records), bool)
    good[reading.rows] = True
    if model.study.data.outcome or at is not None:
        answers = _forecasts(model, values, reasons, at)
    else:
        answers = _classes(model, values, reasons)
    copied = [f"input_{name}" if name in answers else name for name in reading.extras]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, [*copied, *answers]))
    rows, blank = zip(*answers.values(), strict=True), [""] * len(answers)
    for usable, answer, *texts in zip(good, rows, *reading.extras.values(), strict=True):
        writer.writerow([*map(inert, texts), *(answer if usable else blank)])
    return text.getvalue().encode(errors="replace")


def _written(numbers: Array, form: str = ".8f") -> Iterator[str]:
    return ("" if math.isnan(number) else format(number, form) for number in numbers.tolist())


def _classes(model: Model, values: Array, reasons: int) -> Answers:
    result = model.predict_values(values)
    found: Answers = {"prediction": map([inert(it) for it in result.labels].__getitem__, result.choices)}
    found |= {f"p_{it}": _written(own) for it, own in zip(result.labels, result.probabilities.T, strict=True)}
    found["uncertainty"] = _written(result.uncertainty)
    if reasons:
        found |= reasons_for(model, values, result, reasons)
    if model.intervals:
        found |= dict(zip(ENDS, map(_written, model.ends(values, _targets(result)).T), strict=True))
    return found


def _forecasts(model: Model, values: Array, reasons: int, at: float | None) -> Answers:
    result, family = model.forecast(values, at), family_of(model.study)
    name, form = ("prediction", ".8g") if isinstance(family, Numbers) else ("risk", ".8f")
    figures = {name: result.value, f"{name}_low": result.low, f"{name}_high": result.high}
    found: Answers = {title: _written(own, form) for title, own in figures.items()}
    return found | (reasons_for(model, values, None, reasons) if reasons else {})


def _targets(prediction: Prediction) -> Array:
    """For each row, the outcome's place among the labels, or else the predicted label's."""
    choices = prediction.choices
    return choices if prediction.position is None else np.full(len(choices), prediction.position)


def reasons_for(model: Model, values: Array, prediction: Prediction | None, most: int) -> Answers:
    """For each row, the columns that push it up most, and down most, as text. A forecast has no `prediction`.

    Pushes are the logarithms of factors, or with a `unit` differences.
    """
    names, found = np.array(list(model.study.data.columns), object), {title: list[str]() for title in TITLES}
    for rows in (slice(start, start + CACHED_ROWS) for start in range(0, len(values), CACHED_ROWS)):
        vectors = encoder_of(model.study).encode(values[rows], model.network.centre.device)
        pushes, unit = (
            _pushes(model, vectors, prediction.take(rows)) if prediction else _parts(model, vectors)
        )
        titles = np.where(missing := np.isnan(values[rows]), names + " missing", names)
        sizes, form = (pushes, "{} {:+.3g}") if unit else (np.exp(pushes), "{} x{:.3g}")
        for sign, texts in zip((1, -1), found.values(), strict=True):
            best = np.arange(len(pushes))[:, None], np.argsort(-sign * pushes, kind="stable")[:, :most]
            counts = (sign * pushes[best] >= LEAST_PUSH * (unit or 1)).sum(1) * ~missing.all(1)
            listed = zip(titles[best].tolist(), sizes[best].tolist(), counts.tolist(), strict=True)
            texts += [inert("; ".join(map(form.format, own[:count], size))) for own, size, count in listed]
    return {**found}


def _parts(model: Model, vectors: Tensor) -> tuple[Array, float | None]:
    """Each column adds its own part to the log hazard, or to the number on its scale."""
    family, network, unit = family_of(model.study), model.network, None
    assert isinstance(network, Regression)
    slopes = network.weights.mean(0)[:-1, 0]
    if isinstance(family, Numbers):
        slopes = slopes * family.range
        if not family.grid.column.scale:  # What is worth listing depends on the average row's deviation.
            unit = family.range * float(model.forecast_vectors(network.centre[None]).spread[0])
    parts, blocks = network.features(vectors) * slopes, blocks_of(model.study).values()
    return np.stack([parts[:, block.span].sum(1).cpu().numpy() for block in blocks], 1), unit


def _pushes(model: Model, vectors: Tensor, prediction: Prediction) -> tuple[Array, None]:
    """How the odds of each row's target differ from those with a column at its average."""
    centre, own = model.network.centre, _targets(prediction)[:, None] == np.arange(len(model.study.labels))

    def log_odds(given: Tensor) -> Array:
        probabilities = model.predict_vectors(given).probabilities.clip(min=1e-30)
        odds: Array = np.log(probabilities[own] / probabilities.sum(1, where=~own))
        return odds

    without = []
    for block in blocks_of(model.study).values():
        kept, vectors[:, block.span] = vectors[:, block.span].clone(), centre[block.span]
        without.append(log_odds(vectors))
        vectors[:, block.span] = kept
    return (log_odds(vectors) - np.array(without)).T, None


def following(
    model: Model, given: Sequence[str] | None, site: str | None, headers: Iterable[Header]
) -> Model:
    """With the prevalence in a site's `headers`, and then with the shares that are `given`."""
    if model.study.data.outcome and (given or site is not None):
        raise InputError("prevalence: is of labels, and this study has `data.outcome`. Leave the option out.")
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
    rest = 1 - math.fsum(shares.values())
    others = sum(count for label, count in model.counts.items() if label not in shares)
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
            value, noise = count_of(header.labels[label])
            counts[label] += value
            noises[label] += noise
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
