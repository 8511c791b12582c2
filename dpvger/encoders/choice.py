"""From a study to its encoder."""

from pkgutil import resolve_name

from dpvger.base.settings import kept_for_latest
from dpvger.encoders.base import Encoder
from dpvger.encoders.columns import Block, ColumnEncoder
from dpvger.studies.study import Study


def encoder_of(study: Study) -> Encoder:
    """The study's encoder. Cheap to call: an encoder loads anything heavy on its first use."""
    encoder: Encoder = resolve_name(study.encoder.code)(study)
    return encoder


@kept_for_latest
def blocks_of(study: Study) -> dict[str, Block]:
    """Each column's part of a vector, by name. Empty unless the encoder takes each column by itself."""
    encoder = encoder_of(study)
    return encoder.blocks if isinstance(encoder, ColumnEncoder) else {}
