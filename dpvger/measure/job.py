"""Everything that one fit needs, wherever it runs."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from dpvger.base.settings import Name, Settings, problem_at
from dpvger.measure.held_model import HeldModel
from dpvger.measure.settings import GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.release import MAX_ROUND
from dpvger.studies.evaluation import Binning, Evaluation
from dpvger.studies.records import Records
from dpvger.studies.study import Study
from dpvger.summing.layout import Fold, Layout
from dpvger.summing.roster import ShareHeader, SumTerms
from dpvger.summing.share import Share


class Plan(Settings):
    """The public side of a fit. `labels` are those declared for the batch; each gets a generator.

    `seed` sets initial weights. It reaches the noise only if `reproducible`, which is not private.
    With a `fold`, the fit makes a term of a secure sum's share in place of a release. With an `evaluation`,
    histograms take their share of the budget: in a release if its job has a model, and in any new share.
    """

    study: Study
    site: Name
    round: int = Field(ge=1, le=MAX_ROUND)
    labels: tuple[str, ...]
    budget: Budget
    generator: GeneratorSettings
    seed: int = 0
    reproducible: bool = False
    fold: Fold | None = None
    evaluation: Evaluation | None = None

    @model_validator(mode="after")
    def _generator_suits_study(self) -> Self:
        try:
            self.generator.check_suits(self.study)
        except ValueError as error:
            raise problem_at("generator", str(error)) from None
        return self

    def new_share(self, first: int, colluders: int, layout: Layout, binning: Binning | None) -> Share:
        """The share that this fold begins, with the rounds from `first`."""
        assert self.fold is not None
        study, private = self.study, not self.reproducible
        terms = SumTerms(
            study=study.name, digest=study.digest, colluders=colluders, private=private, layout=layout
        )
        header = ShareHeader(
            site=self.site,
            first=first,
            last=self.round,
            declared=self.labels,
            part=self.fold.part,
            terms=terms,
            binning=binning,
        )
        return Share(header, None if private else self.seed)


@dataclass(frozen=True)
class FitJob:
    plan: Plan
    records: Records
    public: Records | None = None
    held: HeldModel | None = None
