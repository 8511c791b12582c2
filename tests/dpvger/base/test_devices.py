import pytest
import torch

from dpvger import Study
from dpvger.base.devices import CPU, full_precision, pick_device, usable_gpus
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from server.scenarios.scenario import Resources
from server.simulate import backend
from tests.support import toy
from tests.support.pages import loaded

BACKENDS = torch.backends
OPERATIONS = [BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv]


@pytest.fixture(params=["an old driver", "no kernel for it"])
def broken_gpu(request, monkeypatch):
    ones = torch.ones

    def failing(*size, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param != "an old driver")
    monkeypatch.setattr(torch, "ones", failing)


def test_a_gpu_that_is_counted_but_unusable_is_passed_over_unless_it_is_named(broken_gpu):
    assert (usable_gpus(), pick_device()) == (0, CPU)
    with pytest.raises(InputError, match="cannot use that GPU"):
        pick_device("cuda:0")


def test_a_simulation_does_not_count_on_an_unusable_gpu(broken_gpu, tmp_path):
    with pytest.raises(InputError, match="0 GPUs were found"):
        backend.backend_for(loaded(tmp_path, resources={"gpus": 1})[0], "ray")
    step = backend.Step(tmp_path, lambda folder, disk, device: device)
    assert backend.on_worker(backend.dpvger.__version__, Resources(), [(step, None)]) == [(CPU, {})]


def precisions():
    return [each.fp32_precision for each in (BACKENDS, *OPERATIONS, BACKENDS.cudnn.conv)]


@pytest.fixture
def restored():
    yield
    torch.set_float32_matmul_precision("highest")
    for each in (BACKENDS, *OPERATIONS):
        each.fp32_precision = "none"
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(
    "switch",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"),
        lambda: torch.set_default_dtype(torch.float16),
    ],
)
def test_full_precision_overrides_a_programs_settings_and_gives_them_back(restored, switch):
    switch()
    before = precisions(), torch.get_default_dtype()
    with full_precision(torch.device("cuda")):
        assert (set(precisions()[1:]), torch.get_default_dtype()) == ({"ieee"}, torch.float32)
    assert (precisions(), torch.get_default_dtype()) == before


def test_a_programs_wider_setting_still_governs_afterwards(restored):
    BACKENDS.fp32_precision = "tf32"
    with full_precision(CPU):
        pass
    BACKENDS.fp32_precision = "ieee"
    assert {each.fp32_precision for each in OPERATIONS} == {"ieee"}


@pytest.mark.parametrize("encoder", ["dct", "gradients"])
def test_a_programs_half_precision_reaches_neither_vectors_nor_a_release(restored, encoder):
    study = Study.model_validate({**toy.STUDY.model_dump(mode="json"), "encoder": encoder})
    records = toy.records(50)
    own = {"study": study, "site": "north", "round": 1, "labels": study.labels, "budget": toy.BUDGET}
    job = FitJob(Plan(**own, generator="gaussian", reproducible=True), records)
    vectors, release = encoder_of(study).encode(records.values, CPU), fit_batch(job, CPU)
    BACKENDS.mkldnn.matmul.fp32_precision = BACKENDS.mkldnn.conv.fp32_precision = "bf16"
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(encoder_of(study).encode(records.values, CPU), vectors)
        assert fit_batch(job, CPU) == release
