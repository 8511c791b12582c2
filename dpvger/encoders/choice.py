"""From a study to its encoder."""

from pkgutil import resolve_name

from dpvger.encoders.base import Encoder
from dpvger.studies.study import Study


def encoder_of(study: Study) -> Encoder:
    """The study's encoder. Cheap to call: an encoder loads anything heavy on its first use."""
    encoder: Encoder = resolve_name(study.encoder.code)(study)
    return encoder
