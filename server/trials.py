"""What the comparison and the planner share: a scenario under several seeds, and the summary of its scores.

Trials use the same records again and again, so they keep no release and no model, only scores.
"""

import csv
import io
import math
import os
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.special import stdtrit

from dpvger.base import stopping
from dpvger.base.console import say, show, working
from dpvger.base.disk import write_atomically
from dpvger.errors import InputError
from dpvger.models.scores import Interval, Z
from dpvger.studies.spelling import inert
from server.core.results import Json, write_json
from server.core.scoring import Scorer
from server.report.figures import titled
from server.scenarios.noise_forecast import warn_of_noise
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream, load_stream
from server.simulate.backend import Workers, workers_on
from server.simulate.options import Metric
from server.simulate.trial import NO_RELEASE, Trial

FORMAT = 1
BLUE, ORANGE, GREY = "#1a5fa8", "#d55e00", "#7d8794"
METRICS = (("accuracy", "balanced_accuracy", "auc", "ece"), ("c_index", "brier"), ("r2", "rmse"))
"""Those of a class, of a time to an event, and of a number."""
ERRORS = ("ece", "brier", "rmse")  # They are better when lower.
GUESSING = {"auc": 0.5, "c_index": 0.5, "r2": 0.0}

Runs = Sequence[tuple[Scenario, Stream]]


@contextmanager
def trying(
    scenario: Scenario, path: Path, seeds: int, backend: str, out: Path | None, kind: str
) -> Iterator[tuple[Runs, Workers, Path]]:
    """The scenario under seeds that count up from its own, who runs its trials, and a folder for the results.

    Trials write nothing before their end, so a stop or a failure leaves no empty folder behind.
    """
    scenarios = [scenario.model_copy(update={"seed": scenario.seed + step}) for step in range(seeds)]
    with working("Reading the data"):
        runs = [(each, load_stream(each, path)) for each in scenarios]
    for note in runs[0][1].notes:
        say(note)
    warn_of_noise(*runs[0])
    folder = folder_for(out, f"{scenario.name}-{kind}")
    try:
        with workers_on(backend) as workers:
            yield runs, workers, folder
    except BaseException:
        with suppress(OSError):
            if folder.resolve() != Path.cwd():
                folder.rmdir()
        if stopping.requested():
            say(
                "Stopped. Nothing was written, as the results need every trial. Fewer --seeds take less time."
            )
            raise SystemExit(1) from None
        raise


class _Scored(Trial):
    """Scores each round's model on the labels declared by then, as a simulation does."""

    def __init__(self, scenario: Scenario, stream: Stream) -> None:
        super().__init__(scenario, stream)
        self.rounds, self._scorer = list[Json](), Scorer(stream.study, stream.test)

    def after_turn(self, round: int) -> None:
        super().after_turn(round)
        seen = self._scenario.timetable.declared(1, round, self._stream.study.labels)
        facts, last = {"seen": seen, "releases": len(self.library.replay.releases)}, self.rounds[-1:]
        same = last and facts.items() <= last[0].items()
        self.rounds.append(last[0] if same else facts | self._scorer.score(self.trainer.model, seen))


def scores_by_round(scenario: Scenario, stream: Stream) -> list[Json]:
    trial = _Scored(scenario, stream)
    if not trial.play(every_round=True).replay.labels:
        raise InputError(NO_RELEASE)
    return trial.rounds


def over_rounds(rounds: Sequence[Json], metric: str) -> float:
    """The mean score, in which a round without a model counts as guessing."""
    chance = (GUESSING.get(metric, 1 / max(len(each["seen"]), 1)) for each in rounds)
    return statistics.fmean(
        guess if each[metric] is None else each[metric] for each, guess in zip(rounds, chance, strict=True)
    )


def headline(chosen: Metric | None, scenario: Scenario) -> str:
    """With two labels one is often rare, and accuracy then says little."""
    if not (outcome := scenario.data.outcome):
        return (chosen or (Metric.AUC if len(scenario.data.labels) == 2 else Metric.ACCURACY)).value
    own = "c_index" if outcome.kind == "survival" else "r2"
    if chosen:
        raise InputError(f"--metric: is for classes, and this outcome is judged by {own}. Leave it out.")
    return own


def metrics_in(scores: Json) -> tuple[str, ...]:
    return next(names for names in METRICS if names[0] in scores)


def mean_interval(values: Sequence[float], variance: float = 0) -> Interval:
    """By Student's t, widened in quadrature by a `variance` that all values share. NaN where undefined."""
    mean, count = statistics.fmean(values or [math.nan]), len(values)
    spread = statistics.variance(values) / count if count > 1 else math.nan
    return Interval.normal(mean, (stdtrit(count - 1, 0.975) / Z) ** 2 * spread + variance)


def over_seeds(runs: Sequence[float | None], variance: float = 0) -> Json:
    """An interval as the results hold it. `margin` is half of its width, and one seed gives none."""
    found = mean_interval([each for each in runs if each is not None], variance)
    parts = {"mean": found.value, "margin": found.high - found.value}
    return {name: None if math.isnan(each) else each for name, each in parts.items()} | {"runs": list(runs)}


def intervals(runs: Sequence[Json]) -> Json:
    return {metric: over_seeds([scores[metric] for scores in runs]) for metric in metrics_in(runs[0])}


def written(metric: str, figure: Json, sign: str = "") -> str:
    """An interval as text: accuracies in per cent, the others as fractions."""
    if figure["mean"] is None:
        return "-"
    scale, digits, unit = (100, 1, "%") if "accuracy" in metric else (1, 3, "")
    margin = "" if figure["margin"] is None else f" ± {figure['margin'] * scale:.{digits}f}"
    return f"{figure['mean'] * scale:{sign}.{digits}f}{margin}{unit}"


def caption(results: Json) -> str:
    seeds = len(results["seeds"])
    return f"{seeds} seeds, 95% intervals" if seeds > 1 else "1 seed, so no intervals"


def folder_for(out: Path | None, name: str) -> Path:
    """By default the first of runs/NAME, runs/NAME-2 and so on that is free. Fails before any work."""
    numbered = (Path("runs", name + (f"-{number}" if number > 1 else "")) for number in count(1))
    out = out or next(path for path in numbered if not path.is_file() and not any(path.glob("*")))
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot be created ({error.strerror}). Choose another --out.") from None
    if not os.access(out, os.W_OK):
        raise InputError(f"{out}: cannot be written to. Choose another --out.")
    return out


def label_scores(axis: Axis, metric: str) -> None:
    axis.set_label_text(titled(metric))
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if "accuracy" in metric:
        axis.set_major_formatter(PercentFormatter(1))
    axis.grid(color="#e3e7ed")


def save(stem: Path, results: Json, rows: Sequence[tuple[dict[str, str], Json]], figure: Figure) -> None:
    """Each of `rows` holds the cells that name it, and its intervals."""
    write_json(stem.with_suffix(".json"), {"format": FORMAT, "private": False, **results})
    text, metrics = io.StringIO(), metrics_in(rows[0][1])
    table = csv.writer(text)
    table.writerow([*rows[0][0], *(metric + part for metric in metrics for part in ("", "_margin"))])
    for names, scores in rows:
        figures = [scores[metric][part] for metric in metrics for part in ("mean", "margin")]
        table.writerow([*map(inert, names.values()), *("" if x is None else f"{x:.5f}" for x in figures)])
    write_atomically(stem.with_suffix(".csv"), text.getvalue().encode("utf-8-sig"))
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The table and the JSON have every name.
        figure.savefig(picture, format="png", dpi=130)
    write_atomically(stem.with_suffix(".png"), picture.getvalue())
    show("These are exact scores from repeated use of the same records, so they are NOT PRIVATE.")
    show(f"The table, plot and JSON are {stem}.csv, .png and .json")
