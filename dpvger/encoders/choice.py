"""From a study to its encoder."""

from dpvger.encoders.base import Encoder
from dpvger.encoders.gradients import Gradients
from dpvger.encoders.images import Dct, Pixels
from dpvger.encoders.pretrained import Pretrained
from dpvger.encoders.table import Table
from dpvger.studies.study import Study


def encoder_of(study: Study) -> Encoder:
    """Cheap to call: an encoder loads anything heavy on its first use."""
    shape = study.data.image
    if shape is None:
        return Table(study.data.columns)
    if study.encoder.kind == "pretrained":
        return Pretrained(study.encoder)
    if study.encoder.kind == "gradients":
        return Gradients(shape)
    return Dct(shape) if study.encoder.kind == "dct" else Pixels(shape)
