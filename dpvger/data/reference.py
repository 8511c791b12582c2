"""From a study's folder of public images to the file that its `reference` encoder pins."""

import math
from pathlib import Path

import numpy as np
import yaml

from dpvger.base.console import say, show, working
from dpvger.base.disk import write_atomically
from dpvger.base.files import Array
from dpvger.base.yaml_file import beside, load_settings
from dpvger.data.check import Described
from dpvger.data.notes import notes_on
from dpvger.data.reading import read_records, read_unlabelled
from dpvger.data.source import find_source, study_of
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.reference import FEWEST_IMAGES, MOST_IMAGES, dimension_for, reference_file
from dpvger.errors import InputError
from dpvger.privacy.accounting import gaussian_mu
from dpvger.studies.encoder_settings import ColourSettings, ReferenceSettings, attach
from dpvger.studies.schema import Schema

USUAL_DELTA = 1e-6
MOST_SHARED = 0.02  # Published sets hold a few copies across their parts.


def write_reference(path: Path, records: int, releases: int, epsilon: float) -> None:
    """The same images and keys give the same file on one machine. Others may round differently."""
    described = load_settings(path, Described)
    given = described.encoder
    if not isinstance(given, ReferenceSettings) or not given.images:
        raise InputError(
            f"{path}: encoder: names no images. Write `encoder: {{kind: reference, images: FOLDER}}`."
        )
    if not (folder := beside(path, given.images)).exists():
        raise InputError(
            f"{path}: encoder.images: {folder} does not exist. Paths start from that file's folder."
        )
    sources = [find_source(name, path).path for name in described.sources()]
    colours = study_of("reference", described.data, ColourSettings(), path, [*sources, folder][0])
    schema = colours.data.model_copy(update={"patient": None, "id": None, "id_pattern": None})
    images = _public_images(folder, schema, sources)
    size = records * gaussian_mu(epsilon, USUAL_DELTA) / math.sqrt(releases)
    dimension = dimension_for(size, len(schema.labels), len(images))
    if given.features == "colour":  # A grey image has few.
        dimension = min(dimension, encoder_of(colours).dimension - 1)
    if "dimension" in given.model_fields_set:
        dimension = given.dimension
    settings = given.model_copy(update={"dimension": dimension, "checksum": None}).located(path.parent)
    try:
        data = reference_file(settings, schema.image_shape, images)
    except ValueError as error:
        raise InputError(f"{folder}: its images {error}. Add others, or lower `encoder.dimension`.") from None
    pins = {"dimension": dimension, "checksum": attach(data)}
    out = path.with_name(given.model_copy(update=pins).file_name)
    try:
        write_atomically(out, data, 0o644)
    except OSError as error:
        raise InputError(
            f"{out}: cannot be written ({error.strerror}). Move {path.name} elsewhere."
        ) from None
    usual = ReferenceSettings.model_validate({})
    changed = {key: it for key, it in given.model_dump().items() if it != getattr(usual, key)}
    keys = {"kind": given.kind, "images": str(given.images), **changed, **pins}
    show(f"Wrote {out}, from {len(images):,} images.")
    show("They must be public: the file is not private, and goes to every site and into every model.")
    show(f"To pin it, replace the encoder in {path} with this line:")
    show(f"encoder: {yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=math.inf).strip()}")


def _public_images(folder: Path, schema: Schema, sources: list[Path]) -> Array:
    with working(f"Reading {folder}"):
        reading = read_unlabelled(folder, schema)
        known = {
            hash(it.tobytes()) for source in sources for it in read_records(source, schema).records.values
        }
    for note in notes_on(reading, str(folder)):
        say(note)
    images = reading.records.values[reading.rows]
    if len(images) < FEWEST_IMAGES:
        raise InputError(
            f"{folder}: gives {len(images)} images. Add more: {FEWEST_IMAGES} will do, and 300 are good."
        )
    if (shared := sum(hash(each.tobytes()) in known for each in images)) > MOST_SHARED * len(images):
        raise InputError(
            f"{folder}: {shared:,} of its images are the sites' records too, and would lose all protection. "
            "Name images that are already published, and are not in the study."
        )
    chosen: Array = images[np.linspace(0, len(images) - 1, min(len(images), MOST_IMAGES)).astype(int)]
    return chosen
