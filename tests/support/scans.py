"""Writes image files."""

import pydicom
from PIL import Image
from pydicom import uid


def item(**tags):
    """A DICOM sequence of one item."""
    found = pydicom.Dataset()
    found.update(tags)
    return [found]


def save(path, picture, syntax=uid.ExplicitVRLittleEndian, **tags):
    """In the format of the suffix; DICOM unless Pillow knows that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in Image.registered_extensions():
        Image.fromarray(picture).save(
            path, **{".jpg": {"quality": 100}, ".webp": {"lossless": True}}.get(path.suffix, {})
        )
        return
    file = pydicom.Dataset()
    file.set_pixel_data(picture, "RGB" if picture.shape[-1] == 3 else "MONOCHROME2", picture.itemsize * 8)
    file.SOPClassUID, file.file_meta.TransferSyntaxUID = uid.SecondaryCaptureImageStorage, syntax
    file.update(tags)
    pydicom.dcmwrite(path, file, enforce_file_format=True)
