"""A server can neither tell when a fit ends, nor make one slower than the doctor has timed."""

import socket
import ssl
import threading
from dataclasses import replace

import httpx
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, RecordDict
from torch.utils.flop_counter import FlopCounterMode

from dpvger.base.devices import CPU
from dpvger.federation.study_file import StudyFile
from dpvger.measure.batch import fit_batch
from dpvger.measure.histograms import _loaded
from dpvger.measure.job import held_model, probe_in
from dpvger.models.classifiers import Network, Regression, Subspaces
from dpvger.models.model import Model
from dpvger.release import parse_release
from dpvger.secagg.share import parse_term
from dpvger.studies.records import joined
from sites.operate.doctor import slowest_jobs
from sites.service.config import load_config
from sites.service.link import ASKED_BYTES, Fleet, _refuse_costly
from tests.support import scored
from tests.support.rig import STUDY, rows


def add(ward, line):
    with (ward.folder / "study.yaml").open("a") as file:
        file.write(f"{line}\n")


def test_a_site_is_off_the_line_by_the_calendar_and_while_a_release_is_late(ward_with):
    ward = ward_with(retention=2)
    add(ward, "rounds: 2")
    end = ward.config.calendar.end  # The window is 180 s.

    def quiet(time):
        ward.time = time
        return ward.tick() and ward.scheduler.quiet

    assert [quiet(end(1) - each) for each in (230, 220)] == [False, True]
    ward.release(1)
    assert [quiet(end(1) + each) for each in (-1, 1, 6)] == [True, True, False]
    assert quiet(end(2) + 600)
    ward.until(lambda: 2 in ward.receipts())
    assert (ward.scheduler.quiet, quiet(end(3) - 10)) == (False, False)


def test_a_message_in_hand_holds_up_a_fit_for_half_the_window_and_no_deletion(ward):
    ward.take_in(rows(range(10)))
    ward.scheduler.cut_line = lambda: False
    for seconds, fitting in (170, False), (90, False), (70, True):
        ward.time = ward.config.calendar.end(1) - seconds
        assert (ward.tick(), bool(ward.scheduler._site._attempt or ward.receipts())) == (True, fitting)
    ward.release(1)
    ward.open_round(2)
    ward.take_in(rows(range(10, 20)))
    ward.open_round(3)
    assert (ward.tick(), ward.files()) == (True, [])


def test_a_cut_ends_a_request_that_the_server_holds_and_lets_no_other_begin():
    def greet():
        with pytest.raises((httpx.TransportError, ConnectionError)):
            fleet.greet()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, key = f"127.0.0.1:{listener.getsockname()[1]}", ec.generate_private_key(ec.SECP384R1())
        with Fleet(address, ssl.create_default_context(), key) as fleet:
            (thread := threading.Thread(target=greet)).start()
            with listener.accept()[0] as held:
                assert held.recv(1 << 16)
                fleet.cut()
                held.settimeout(30)  # Half of the time after which the site would give up by itself.
                assert held.recv(1 << 16) == b""
            thread.join()
            greet()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_message_may_hold_a_large_model_but_little_else():
    fair = {"model": bytes(ASKED_BYTES), "have": ["1:" + "0" * 64] * 1000, "first": [1] * 4000}
    _refuse_costly(ConfigRecord(fair).deflate(), 1000)
    for each in (
        ConfigRecord({"have": fair["have"], "first": fair["first"]}),
        ConfigRecord({"study": "x" * ASKED_BYTES}),
        ConfigRecord(dict.fromkeys(map(str, range(5000)), 0)),
        RecordDict({"x" * 20_000: ConfigRecord()}),
    ):
        with pytest.raises(ValueError, match="too much"):
            _refuse_costly(each.deflate(), 10)


def test_a_probe_longer_than_any_table_has_is_not_read():
    probes = [probe_in(scored.model_bytes(probe=[0] * size), scored.STUDY) for size in (5000, 100_000)]
    assert list(map(len, probes)) == [5000, 0]


def test_no_model_that_a_site_accepts_takes_more_work_than_the_doctors(ward):
    add(ward, "evaluation: {share: 0.1}")
    config, batch = load_config(ward.folder), scored.records(50)
    plain, fold = slowest_jobs(config, replace(batch, values=batch.values[:, ::2], ids=batch.values[:, 0]))
    study, size = config.study.study, parse_term(fit_batch(fold, CPU)).layout.joint.centre
    assert size, "the share has no probe"

    def work(held):
        with FlopCounterMode(display=False) as counter:
            fit_batch(replace(plain, held=held), CPU)
        return counter.get_total_flops()

    def held(network):
        return held_model(Model(study, network, dict.fromkeys(study.labels, 1), True, {}).to_bytes(), study)

    def network(*hidden):
        return Network((3, *hidden, 2), torch.Generator())

    slow = network(513), network(255, 255), network(*[42] * 8), Regression((3, 2), [(0, 1)] * 1000)
    assert [held(each) for each in slow] == [None] * 4
    fair = network(512), network(32, 32), Regression((3, 2), [(0, 1)] * 200), Subspaces((3, 2), 32)
    widest, *others = (work(held(each)) for each in fair)
    assert work(None) < min(others) <= max(others) < widest == work(plain.held)


@pytest.mark.parametrize(
    "outcome",
    [
        {"kind": "survival", "time": "days", "event": "died", "horizon": 99},
        {"kind": "number", "column": "stay", "min": 1, "max": 9},
    ],
)
def test_the_doctor_times_a_model_and_a_probe_of_any_outcome(ward, outcome):
    data = {"patient": "patient", "columns": STUDY["data"]["columns"], "outcome": outcome}
    config = replace(
        ward.config,
        study=StudyFile(**{**STUDY, "data": data, "encoder": "curves", "evaluation": {"share": 0.1}}),
    )
    plain, fold = slowest_jobs(config, joined(config.study.data, []))
    assert _loaded(plain.held)
    assert parse_release(fit_batch(plain, CPU), "").header.scores
    assert parse_term(fit_batch(fold, CPU)).layout.joint.centre
