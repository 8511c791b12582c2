"""Writes samples of encoders' vectors, and two tiny models: python -m tests.formats.make_vectors FOLDER

Samples that exist are never made again.
"""

import contextlib
import hashlib
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import dpvger
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of

COLUMNS = {
    "plain": {"min": -3.7, "max": 12.1},
    "typical": {"min": 0, "max": 9, "typical": 1.3, "integer": True},
    "skewed": {"min": 0, "max": 500},
    "binned": {"min": 1, "max": 8.5, "bins": 7},
    **{f"of {size}": {"values": range(size)} for size in (1, 2, 3, 7)},
    "or other": {"values": ["a"], "other": True},
}


def tiny_models():
    """One of each kind that is pooled differently. Returns their checksums."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    models = {
        "vit": transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)),
        "resnet": transformers.ResNetModel(resnet),
    }
    for name, model in models.items():
        for weights in model.parameters():
            weights.data.normal_(0, 0.3)
        model.save_pretrained(name)
    files = {name: b"".join(map(Path.read_bytes, sorted(Path(name).iterdir()))) for name in models}
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def cases(random):
    for kind, more in (("table", {}), ("curves", {"log": {"min": 0.5, "max": 32, "scale": "log"}})):
        columns = COLUMNS | more
        rows = np.transpose(
            [
                random.uniform(it["min"] - 1, it["max"] + 1, 40)
                if "min" in it
                else random.integers(len(it["values"]) + ("other" in it), size=40)
                for it in columns.values()
            ]
        )
        rows[random.random(rows.shape) < 0.1] = np.nan
        yield kind, kind, {"columns": columns}, rows.astype(np.float32)
    rows = random.normal(size=(20, 5)).astype(np.float32)
    rows[0, 1] = np.nan
    yield "vectors", {"kind": "vectors", "length": 5, "bound": 2}, {}, rows
    for (model, sha256), channels in zip(tiny_models().items(), (1, 3), strict=True):
        data = {"image": {"height": 12, "width": 20, "channels": channels}}
        images = random.integers(0, 256, (6, 12, 20, channels), np.uint8)
        keys = {"model": model, "side": 16, "dimension": 12}
        yield f"pretrained-{model}", {"kind": "pretrained", **keys}, data, images
        keys |= {"sha256": sha256, "blocks": 2, "grid": 2}
        yield f"frozen-{model}", {"kind": "frozen", **keys}, data, images


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        for name, encoder, data, values in cases(np.random.default_rng(0)):
            study = dpvger.Study(name="sample", data={"labels": [0, 1], **data}, encoder=encoder)
            coder = encoder_of(study)
            facts = {"study": study.model_dump_json(), "digest": study.digest, "bound": coder.bound}
            np.savez_compressed(name, values=values, vectors=coder.encode(values, CPU), **facts)
