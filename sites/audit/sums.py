"""The secure sum as the server and the colluders see it. The sites hold no records, so all is noise."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dpvger.audit.accountant import cost
from dpvger.audit.cases import LABELS, Case
from dpvger.audit.curators import Step
from dpvger.audit.finding import Finding
from dpvger.audit.masks import SUBJECT, check_uniform
from dpvger.audit.models import made_up_model
from dpvger.audit.noise import Measured, repeats
from dpvger.base import files
from dpvger.fitting import opening
from dpvger.privacy.shares import step_of
from dpvger.studies.aggregation import Aggregation
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.timetable import Timetable
from dpvger.summing.roster import MaskedShare, parse_masked
from dpvger.summing.share import new_key, public_of
from sites.audit.consortium import Consortium, Watched, scratch
from sites.core.ledger import FILE as LEDGER
from sites.core.ledger import SHARES_FILE
from sites.core.policy import Policy
from sites.core.site import Setup


@dataclass(frozen=True)
class _Sum:
    """The roster has the `honest` sites and `joining` colluders. The cohort has `others` beside the first."""

    name: str
    honest: int
    colluders: int
    joining: int
    others: int
    every: int = 1
    sums: int = 1
    scored: bool = False

    def consortium(self, folder: Path, case: Case) -> Consortium:
        """Only two labels ever arrive. No two sites score one model, and the last scores none."""
        plan, evaluation = case.plan, Evaluation(share=0.2) if self.scored else None
        aggregation = Aggregation(kind="secure", colluders=self.colluders, every=self.every)
        timetable = Timetable(None, [LABELS] * 9)
        policies = [
            Policy(name=f"site-{number}", privacy=plan.budget, evaluation=number < 2)
            for number in range(self.honest)
        ]
        setups = [
            Setup(plan.study, each, timetable, aggregation=aggregation, evaluation=evaluation)
            for each in policies
        ]
        consortium = Consortium(folder, setups, self.others)
        for seed, site in enumerate(consortium.sites if self.scored else ()):
            (site.folder / files.MODEL_FILE).write_bytes(made_up_model(plan.study, seed=seed))
        return consortium


SUMS = (
    _Sum("whole cohort", 3, 1, 1, 1, sums=2),
    _Sum("small roster, three folds", 2, 2, 2, 9, every=3),
    _Sum("one site, two colluders", 1, 3, 2, 8),
    _Sum("scores of other models", 3, 1, 1, 4, scored=True),
)


def check_sums(case: Case, trials: int) -> Iterator[Finding]:
    """The more labels the study has, the more draws there are of each count's noise."""
    labels = [*LABELS, *map(str, range(trials // 5))]
    case = replace(case, data={"labels": labels, "image": {"height": 4, "width": 4}})
    streams, masked = [], []
    for each in SUMS:
        measured, subject = Measured(), f"{SUBJECT}, {each.name}"
        with scratch() as folder:
            consortium = each.consortium(folder, case)
            for round in range(1, each.every * each.sums + 1):
                consortium.pass_round(round)
                if round % each.every == 0:
                    shares = consortium.collect(consortium.roster(each.joining))
                    steps = list(_opened(shares))
                    for step in steps:
                        measured.add(step)
                    streams += [step.noise for step in steps]
                    masked += [share.words for share in shares[: each.honest]] if each.sums > 1 else []
        yield from (found for found in measured.findings(subject) if found.check != "grid")
        yield _receipt(subject, case, each.colluders, shares)
    yield repeats(SUBJECT, [torch.cat(streams)])
    yield check_uniform(masked)


def _opened(shares: list[MaskedShare]) -> Iterator[Step]:
    total = opening.added(shares)[0]
    for _, mechanism, place in shares[0].header.terms.layout.places():
        noise = torch.from_numpy(total[place] * step_of(mechanism))
        yield Step(mechanism, torch.zeros_like(noise), noise, noise, is_count=False)


def _receipt(subject: str, case: Case, colluders: int, shares: list[MaskedShare]) -> Finding:
    """The noise was measured against the layout, so the layout must be within the budget."""
    (epsilon, delta), terms = case.budget, shares[0].header.terms
    costs = {tuple(it.mechanism for it in own.statistics) for own in terms.layout.labels.values()}
    spent, header = max(cost(each, delta) for each in costs), opening.open_sum(case.plan.study, shares).header
    stated = (header.epsilon, header.delta, header.private, header.sum and header.sum.colluders)
    if stated != (epsilon, delta, True, colluders):
        return Finding("receipt", subject, False, "the opened sum misstates its budget or its colluders")
    evidence = f"a label costs {spent / epsilon:.4f} of its budget"
    return Finding("receipt", subject, spent <= epsilon * (1 + 1e-9), evidence)


def check_lies(case: Case) -> Iterator[Finding]:
    with scratch() as folder:
        fault = next(_faults(_Sum("", 1, 1, 0, 5).consortium(folder / "sites", case), folder / "copy"), None)
    evidence = "each round left once, and each lie was refused, also by a site that was restored"
    yield Finding("lying server", SUBJECT, not fault, fault or evidence)


def _faults(consortium: Consortium, copy: Path) -> Iterator[str]:
    [site] = consortium.sites
    site.pass_round(1)
    before = site.ask(closing=True)
    hints = json.dumps({LABELS[0]: {"centre": [], "clip": 0.5, "count": 1}})
    if site.ask(closing=True, hints=hints) != before:
        yield "a hint was taken during a fit's window, where it would tell when the fit began"
    whole, smaller = consortium.roster(5), consortium.roster(1)
    lies: dict[str, dict[str, object]] = {
        "a stranger": {"members": {**whole.members, "stranger": public_of(new_key())}},
        "another nonce for the site": {"members": {**whole.members, site.name: public_of(new_key())}},
        "other terms": {"agreement": new_key()},
    }
    for what, lie in lies.items():
        if site.ask(rosters=[whole.model_copy(update=lie).model_dump_json()]).get("releases"):
            yield f"a roster with {what} was answered"
    shutil.copytree(site.folder, copy)
    [first] = site.answers(whole)
    for restored in (None, SHARES_FILE, LEDGER):
        if restored == LEDGER:
            (site.folder / SHARES_FILE).unlink()
        if restored:
            shutil.copy(copy / restored, site.folder)
        for _ in range(2):
            for roster in smaller, whole.model_copy(update={"round": 2}), whole:
                site.ask(rosters=[roster.model_dump_json()])
            site.pass_round(1)
        if _most_answers(site) > 1:
            yield "a round got a second answer" + (f" after {restored} was restored" if restored else "")
    # A copy of the whole folder can answer again. It must not put the same mask on later rounds.
    shutil.copytree(copy, site.folder, dirs_exist_ok=True)
    site.ask(over=1, late=[whole.members[site.name]])
    site.pass_round(2)
    site.offers()
    if any(again.header.last != first.header.last for again in site.answers(whole)):
        yield "a site that was restored whole used a mask again, on a share with one more round"


def _most_answers(site: Watched) -> int:
    """Anything that is no masked share fails the check."""
    headers = [parse_masked(data, site.name).header for data in site.sent]
    return max(Counter(round for each in headers for round in range(each.first, each.last + 1)).values())
