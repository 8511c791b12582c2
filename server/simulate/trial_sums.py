"""A scenario's secure sum with real folds, keys and masks, but with shares in memory and not in ledgers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.estimate.sums import Hinter, open_sum
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob
from dpvger.release import Release
from dpvger.secagg.masks import noise_part
from dpvger.secagg.messages import Fold, Hints, MaskedShare, Roster, parse_masked
from dpvger.secagg.share import Share, new_key, parse_term, public_of
from dpvger.studies.evaluation import Binning
from dpvger.studies.study import Study
from server.scenarios.gatherings import Gathering, gatherings
from server.scenarios.scenario import Scenario, summing_sites


class TrialSums:
    """Plays the sites that join the sum, and the server. `hints` holds those that each site last heard."""

    def __init__(self, scenario: Scenario, study: Study, reproducible: bool) -> None:
        self._study, self._sites, self._hinter = study, summing_sites(scenario), Hinter(study)
        self._colluders = scenario.aggregation.colluders if scenario.aggregation else 0
        self._gatherings = {each.round: each for each in gatherings(scenario)}
        self.hints: dict[str, Hints] = {site.name: {} for site in self._sites}
        self._keys = {
            name: new_key(scenario.seed, name) if reproducible else new_key() for name in self.hints
        }
        self._cohort = {name: public_of(key) for name, key in self._keys.items()}
        self._shares: dict[str, tuple[Share, Array]] = {}
        self._folded = dict.fromkeys(self.hints, 0)

    def fold(self, job: FitJob) -> None:
        site = job.plan.site
        share, before = self._shares.get(site, (None, 0))
        fold = (
            Fold(part=0, layout=share.header.terms.layout)
            if share
            else Fold(part=noise_part(len(self._cohort), self._colluders), hints=self.hints[site])
        )
        plan = job.plan.model_copy(update={"fold": fold})
        layout, words = parse_term(fit_batch(replace(job, plan=plan), CPU))
        if share:
            share = share.extended(plan.round, plan.labels)
        else:
            share = plan.new_share(
                self._folded[site] + 1, self._colluders, layout, job.held.binning if job.held else None
            )
        self._shares[site], self._folded[site] = (share, words + before), plan.round

    def end_round(self, round: int) -> Iterator[Release]:
        for roster in self._rosters(self._gatherings[round]) if round in self._gatherings else ():
            release = open_sum(self._study, (self._masked(site, roster) for site in roster.members))
            self._hinter.add_sum(release)
            yield release
        self.hints |= {site.name: self._hinter.hints for site in self._sites if round not in site.offline}

    def _rosters(self, gathering: Gathering) -> list[Roster]:
        nonces: defaultdict[tuple[str, Binning | None], dict[str, str]] = defaultdict(dict)
        for site in gathering.shares:
            share, words = self._shares[site]
            share = share.with_keys(self._cohort, self._keys[site])
            self._shares[site], offer = (share, words), share.offer(gathering.due)
            nonces[offer.agreement, offer.binning][site] = offer.nonce
        return [
            Roster(round=gathering.due, agreement=key, members=own, binning=binning)
            for (key, binning), own in nonces.items()
        ]

    def _masked(self, site: str, roster: Roster) -> MaskedShare:
        stopping.check()
        share, words = self._shares.pop(site)
        return parse_masked(share.mask(words, roster), site)
