"""Reads a report as a browser would, and makes small runs to report on."""

from collections import defaultdict
from html.parser import HTMLParser

import numpy as np

from dpvger.base.devices import CPU
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import train_model
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.studies.records import Records
from server.core.library import Library
from server.core.results import results_of
from server.core.scoring import Scorer
from server.scenarios.scenario import load_scenario
from server.scenarios.sources import load_stream
from tests.support import toy


class Page(HTMLParser):
    """`text` and `rows` are by section id; `tags` holds every (name, attributes)."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.rows = [], defaultdict(str), defaultdict(list)
        self._section, self._in_cell = "", False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self._section = dict(attributes)["id"]
        elif tag == "tr":
            self.rows[self._section].append([])
        elif tag in ("td", "th"):
            self.rows[self._section][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text[self._section] += data
        if self._in_cell:
            self.rows[self._section][-1][-1] += data.strip()

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


def loaded(folder, **changes):
    """The toy scenario and its stream."""
    path = toy.scenario(folder, **changes)
    scenario = load_scenario(path)
    return scenario, load_stream(scenario, path)


def served(folder, study, records, budgets, test=None):
    """What a real server knows once each site of `budgets` has released once: results, library, scorer."""
    library = Library(folder / "releases", study, print)
    for round, (site, budget) in enumerate(budgets.items(), 1):
        plan = Plan(
            study=study, site=site, round=round, labels=study.labels, budget=budget, generator="gaussian"
        )
        library.add(site, fit_batch(FitJob(plan, records), CPU))
    if test is None:
        return results_of(library, []), library, None
    scorer = Scorer(study, test)
    scores = scorer.score(train_model(library.replay, ClassifierSettings(**toy.QUICK), 0, CPU), study.labels)
    return results_of(library, [{"round": len(budgets), **scores}]), library, scorer


def table(labels, count=3000, seed=0):
    """Rows in which age and ward follow the label."""
    random = np.random.default_rng(seed)
    chosen = random.integers(0, len(labels), count)
    age = 30 + 40 * chosen / (len(labels) - 1) + random.normal(0, 8, count)
    ward = np.where(random.random(count) < 0.9, chosen > 0, chosen == 0)
    return Records(np.c_[age, ward].astype(np.float32), chosen, np.arange(count).astype(str))
