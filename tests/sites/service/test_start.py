import pytest

from dpvger import Study
from sites.service.client_process import EncoderProbe
from tests.support import toy
from tests.support.commands import wait_until


@pytest.mark.slow
def test_a_site_learns_at_its_start_that_its_encoders_weights_are_missing(worker, tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    encoder = {"kind": "pretrained", "model": str(tmp_path)}
    study = Study.model_validate({**toy.STUDY.model_dump(mode="json"), "encoder": encoder})
    sound, broken = EncoderProbe(worker, toy.STUDY), EncoderProbe(worker, study)
    wait_until(lambda: sound.poll() or sound._job is None)
    assert not caplog.text
    wait_until(lambda: broken.poll() or caplog.text)
    broken.poll()
    assert caplog.text.count("The encoder cannot be loaded: encoder") == 1
