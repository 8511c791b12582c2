"""Which model a site scores, in plain releases and in a secure sum, and what a server can do about it."""

import json
from contextlib import closing

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict

from dpvger import Budget, load_release
from dpvger.base.devices import CPU
from dpvger.base.files import MODEL_FILE
from dpvger.federation import protocol
from dpvger.measure.histograms import histograms
from dpvger.measure.job import held_model
from dpvger.models.steps import mixed_in
from dpvger.privacy.accounting import composed_mu, gaussian_mu
from dpvger.privacy.budget import step_of
from dpvger.secagg.messages import parse_masked
from dpvger.studies.calendar import Timetable
from dpvger.studies.records import joined
from server.core.index import file_name
from server.simulate.consortium import LocalGrid
from sites.core.app import app
from sites.core.site import Policy, Setup, Site, leave
from sites.service import worker
from tests.support import consortium
from tests.support.hospital import Fits, pass_round, release_of
from tests.support.scored import BUDGET, EVALUATION, STUDY, model_bytes, records

OLD, NEW = model_bytes(log_odds=[-1, 1]), model_bytes(log_odds=[1, 0.5])
LAVISH = {"privacy": Budget(epsilon=1000, delta=0.01)}


def binning(model):
    return held_model(model, STUDY).binning


def probing(number):
    return model_bytes(probe=[number] * (1 + mixed_in(STUDY).sum() + len(mixed_in(STUDY))))


def open_site(folder, **policy):
    terms = {"evaluation": EVALUATION.model_dump(mode="json")}
    policy = Policy(name="north", privacy=BUDGET, release_every=1, **policy)
    return closing(
        Site(folder, Setup(STUDY, policy, Timetable(None), calendar=terms, evaluation=EVALUATION), Fits())
    )


def tell(site, kind, **fields):
    request = {"version": protocol.VERSION, "study": json.dumps(site.setup.terms()), "have": [], **fields}
    LocalGrid({})  # It gives this process the identity that a message needs.
    message = Message(RecordDict({protocol.RECORD: ConfigRecord(request)}), 2, kind)
    context = Context(0, 0, {"folder": str(site.folder)}, RecordDict(), {})
    assert app(message, context).content[protocol.RECORD]["status"] == "ok"


def test_a_site_scores_the_model_that_it_held_when_intake_closed(tmp_path):
    with open_site(tmp_path) as site:
        pass_round(site, 1, records(20))
        tell(site, protocol.MODEL, model=OLD)
        pass_round(site, 2, records(20))
        tell(site, protocol.MODEL, model=NEW)
        tell(site, protocol.RELEASES, evaluation='{"share": 0.5}')
        pass_round(site, 3)
        first, second, third = (release_of(site, round).header.scores for round in (1, 2, 3))
    assert (first, second.binning, third.binning) == (None, binning(OLD), binning(NEW))
    assert third.evaluation == EVALUATION


def test_a_table_is_measured_at_the_probe_held_when_intake_closed_even_without_scores(tmp_path):
    setup = Setup(STUDY, Policy(name="north", privacy=BUDGET, release_every=1), Timetable(None))
    with closing(Site(tmp_path, setup, Fits())) as site:
        tell(site, protocol.MODEL, model=probing(1e9))
        pass_round(site, 1, records(20))
        tell(site, protocol.MODEL, model=probing(0.5))
        pass_round(site, 2, records(20))
        tell(site, protocol.MODEL, model=probing(10**400))
        pass_round(site, 3, records(20))
        probes = [set(release_of(site, round).joint.arrays.get("centre", ())) for round in (1, 2, 3)]
    assert probes == [{128}, {0.5}, set()]


def test_a_site_that_refuses_gives_its_generators_the_whole_budget(tmp_path):
    with open_site(tmp_path, evaluation=False) as site:
        tell(site, protocol.MODEL, model=OLD)
        pass_round(site, 1, records(20))
        made = release_of(site, 1)
    assert (made.header.scores, made.scores) == (None, {})
    assert composed_mu(made.generators["ill"].mechanisms) == pytest.approx(gaussian_mu(1, 1e-6))


def test_a_real_site_hands_the_model_to_its_child(tmp_path):
    with open_site(tmp_path) as site:
        tell(site, protocol.MODEL, model=OLD)
        pass_round(site, 1, records(20))
        job = site._start_fit.jobs[0]
    (tmp_path / "made").write_bytes(worker.perform(worker.fit_request(job, "cpu")))
    assert load_release(tmp_path / "made").header.scores.binning == binning(OLD)


@pytest.fixture
def ring(tmp_path):
    opened = []

    def ring(models, every=1, **policies):
        policies = {name: LAVISH | policies.get(name, {}) for name in models}
        made = consortium.Ring(tmp_path, list(models), 1, every, None, policies, STUDY, EVALUATION)
        opened.append(made)
        give(made, models)
        return made

    yield ring
    opened[0].close()


def give(ring, models):
    for name, model in models.items():
        (ring.folder / name / MODEL_FILE).write_bytes(model)


def fold(ring, round):
    batches = {name: records(60, 10 * round + at) for at, name in enumerate(ring.names)}
    for name, batch in batches.items():
        pass_round(ring.sites[name], round, batch)
    return batches


def total_of(ring):
    [header] = ring.library.totals.values()
    return load_release(ring.library.folder / file_name(header.site, header.round))


def assert_holds(total, model, batches):
    exact = histograms(STUDY, EVALUATION, held_model(model, STUDY), joined(STUDY.data, batches), CPU)
    assert (total.header.scores.binning, exact.sum()) == (binning(model), 60 * len(batches))
    assert np.abs(np.array(list(total.scores.values())) - exact).max() < 0.6


def test_a_share_keeps_the_model_that_it_was_made_with(ring):
    ring = ring(dict.fromkeys("ab", OLD), every=2)
    first = fold(ring, 1)
    give(ring, dict.fromkeys("ab", NEW))
    second = fold(ring, 2)
    ring.turn()
    assert_holds(total_of(ring), OLD, [*first.values(), *second.values()])


def test_a_share_keeps_its_first_probe_and_joins_no_sum_at_another(ring):
    ring = ring({"a": probing(0.5), "b": probing(0.5), "c": probing(2)}, every=2)
    fold(ring, 1)
    give(ring, dict.fromkeys("ac", probing(1)))
    fold(ring, 2)
    roster = ring.roster("abc")
    a, b, c = (ring.answer(name, roster) for name in "abc")
    assert [set(each.header.terms.layout.joint.centre) for each in (a, b)] == [{0.5}, {0.5}]
    assert c is None


def test_a_site_that_refuses_or_holds_another_model_stays_in_the_sum_and_adds_only_noise(ring):
    ring = ring({"a": OLD, "b": NEW, "c": NEW, "d": NEW, "e": b"damaged"}, d={"evaluation": False})
    batches = fold(ring, 1)
    ring.turn()
    total = total_of(ring)
    assert (list(total.header.sum.members), total.header.scores.sites) == (list("abcde"), ("b", "c"))
    assert_holds(total, NEW, [batches["b"], batches["c"]])


def test_a_site_that_comes_to_refuse_withholds_what_its_share_holds(ring):
    ring = ring(dict.fromkeys("ab", OLD))
    batches = fold(ring, 1)
    ring.policies["b"] = LAVISH | {"evaluation": False}
    ring.reopen("b")
    ring.turn()
    assert_holds(total_of(ring), OLD, [batches["a"]])


def test_a_roster_that_names_another_model_gets_a_site_s_full_part_of_the_noise_and_no_score(ring):
    ring = ring({"a": OLD}, a={"privacy": BUDGET})
    pass_round(ring.sites["a"], 1, records(5000))
    share = ring.answer("a", ring.roster("a", binning=binning(NEW)))
    ring.library.add("a", ring.sites["a"].ledger.release(1))
    places = [each for each in share.header.terms.layout.places() if each[1].name == "scores"]
    noise = np.concatenate([share.words[place] * step_of(it) / it.sigma for _, it, place in places])
    assert 0.15 < np.sqrt(np.mean(noise**2)) < 2.5
    assert (share.header.binning, total_of(ring).scores) == (None, {})


def test_sites_that_are_told_of_different_models_cancel_no_mask(ring):
    ring = ring(dict.fromkeys("ab", OLD))
    fold(ring, 1)
    rosters = [ring.roster("ab", binning=binning(model)) for model in (OLD, NEW)]
    total = sum(ring.answer(name, roster).words for name, roster in zip("ab", rosters, strict=True))
    assert np.median(np.abs(total.astype(float))) > 2.0**58


def test_a_site_counts_as_closing_from_a_little_before_a_fit_can_begin(ward_with):
    ward, found = ward_with(), []
    for seconds in (-60, -10, 10):
        ward.time = ward.config.calendar.end(1) - ward.config.calendar.window + seconds
        ward.tick()
        found.append(ward.scheduler.closing)
    assert found == [False, True, True]


def test_a_closing_site_sends_no_scores_that_it_has_come_to_refuse(ring):
    ring = ring(dict.fromkeys("ab", OLD), every=3)
    fold(ring, 1)
    for site, scores in zip(ring.sites.values(), (False, True), strict=True):
        leave(site.ledger, site.setup.policy.model_copy(update={"evaluation": scores}))
        assert bool(parse_masked(site.ledger.release(1), "").header.binning) == scores
