"""A site whose fits the test can see and hold up."""

from dpvger.base.devices import CPU
from dpvger.measure.batch import fit_batch
from dpvger.release import parse_release
from dpvger.studies.calendar import Moment, Timetable
from sites.core.site import Policy, Setup, Site
from tests.support import toy


class Fits:
    def __init__(self):
        self.jobs, self.cancelled, self.stuck = [], 0, False

    def __call__(self, job):
        self.jobs.append(job)
        return self

    def result(self):
        return None if self.stuck else fit_batch(self.jobs[-1], CPU)

    def cancel(self):
        self.cancelled += 1

    @property
    def sizes(self):
        return [len(job.records) for job in self.jobs]


def open_site(folder, fits=None, name="north", study=toy.STUDY, timetable=None, **policy):
    policy.setdefault("release_every", 1)
    setup = Setup(study, Policy(name=name, privacy=toy.BUDGET, **policy), timetable or Timetable(None))
    return Site(folder, setup, fits or Fits())


def pass_round(site, round, records=None):
    if records is not None:
        site.deliver(f"round {round}", records, round)
    assert site.advance(Moment(round, round - 1))
    assert site.advance(Moment(round, round))


def release_of(site, round):
    return parse_release(site.ledger.release(round), "the ledger")


def rounds_released(site):
    return [receipt.round for receipt in site.ledger.receipts()]
