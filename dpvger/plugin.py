"""What a package needs to add an encoder or a generator. Later releases keep these names working.

An encoder is an `EncoderKind` under the entry point group `dpvger.encoders`, with an `Encoder`. A generator
is a `GeneratorKind` under `dpvger.generators`, with code that offers what `GeneratorCode` lists.
"""

from dpvger.base.files import check_arrays
from dpvger.encoders.base import Encoder
from dpvger.encoders.choice import encoder_of
from dpvger.measure.kinds import GeneratorCode, Pool, Sampler, Task
from dpvger.measure.settings import GeneratorKind
from dpvger.privacy.accounting import share_of
from dpvger.privacy.budget import Measurement, Mechanism
from dpvger.privacy.curator import Curator, Query, clip_rows
from dpvger.release import Generator
from dpvger.studies.encoder_settings import EncoderKind

__all__ = [
    "Curator",
    "Encoder",
    "EncoderKind",
    "Generator",
    "GeneratorCode",
    "GeneratorKind",
    "Measurement",
    "Mechanism",
    "Pool",
    "Query",
    "Sampler",
    "Task",
    "check_arrays",
    "clip_rows",
    "encoder_of",
    "share_of",
]
