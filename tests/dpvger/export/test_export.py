import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from dpvger import InputError, Study, train
from dpvger.encoders.choice import encoder_of
from dpvger.export.whole import as_onnx
from dpvger.models.classifiers import Network, Regression
from dpvger.models.model import Model
from tests.support import patients
from tests.support.commands import run_here

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    data = as_onnx(model, "run")
    names = [node.name for node in onnx.load_from_string(data).graph.node]
    assert len(set(names) - {""}) == len(names)  # ONNX Runtime 1.20 names the nodes that it adds after these.
    return onnxruntime.InferenceSession(data, options)


def untrained(study, records, hidden=(16,)):
    """Random weights, large enough that the probabilities depend on every part of a vector."""
    random, vectors = torch.Generator().manual_seed(0), encoder_of(study).encode(records, torch.device("cpu"))
    network = Network((vectors.shape[1], *hidden, 2), random)
    network.layers[-1].mean.data.normal_(0, 0.3, generator=random)
    network.centre, network.scale = vectors.mean(0), (vectors - vectors.mean(0)).std().view(1)
    return Model(study, network, {study.labels[0]: 70, study.labels[-1]: 30}, True, {})


def check(model, records, feeds):
    found = session_of(model).run(["probabilities"], feeds)[0]
    expected = model.predict(records).probabilities
    assert expected[:, 0].std() > 0.02
    np.testing.assert_allclose(found, expected, atol=2e-5)


def fed(table):
    return {
        name: np.array(cells, object if isinstance(cells[0], str) else np.float32)[:, None]
        for name, cells in table.items()
    }


@pytest.mark.parametrize("kind", ["pixels", "dct", "gradients"])
@pytest.mark.parametrize(
    ("shape", "span"), [((28, 28, 1), None), ((40, 19, 3), None), ((9, 50, 3), (-5, 900))]
)
def test_images(kind, shape, span):
    image = dict(zip(("height", "width", "channels"), shape, strict=True))
    study = Study(name="s", data={"labels": list("abc"), "image": image, "pixel_range": span}, encoder=kind)
    random = np.random.default_rng(0)
    pictures = random.integers(0, 256, (24, *shape)).astype(np.uint8)
    pictures[0], pictures[1], pictures[2:12, :, :12], pictures[6:18, 6:] = 0, 255, 0, 0
    model = untrained(study, pictures)
    pictures = pictures.astype(np.float32) * 4 - 20 if span else pictures
    check(model, pictures, {"pixels": pictures})


@pytest.mark.parametrize("encoder", ["table", "curves"])
def test_raw_cells_are_read_as_predict_reads_them(encoder):
    columns = {
        "Âge (years)": {"min": 18, "max": 100, "missing": [999], "codes": {"-1": 90}},
        "dose": {"min": 0.5, "max": 400, "bins": 7, **({"scale": "log"} if encoder == "curves" else {})},
        "flag": {"values": [0, 1]},
        "code": {"values": {"low": ["a", "0.5", "x.y*"], "high": ["A", "-2", "Café noir"]}, "other": True},
    }
    data = {"labels": ["no", "never", "yes"], "missing": ["", "NA"], "columns": columns}
    flags = ["0", "1", "1.0", " 01 ", "TRUE", "false", "0,00", "2", "", "10", "-0", "+1"]
    codes = [
        "a",
        "A",
        " a",
        ".50",
        "0,5",
        "X.Y*",
        "xay",
        "-2.0",
        "2",
        "CAFÉ  noir",
        "Cafe\u0301 noir",
        "na",
        " ",
    ]
    ages, doses = [np.nan, 5, 18, 47.3, 100, np.inf, 999, -1], [np.nan, 0, -3, 0.7, 12.34, 399, 1e9]
    random = np.random.default_rng(0)
    kinds = dict(zip(columns, (ages, doses, flags, codes), strict=True))
    table = {name: [cells[0], *random.choice(cells, 300).tolist()] for name, cells in kinds.items()}
    table["flag"][0] = table["code"][0] = ""
    study = Study(name="s", data=data, encoder=encoder)
    check(untrained(study, random.uniform(0, 2, (9, 4)) * [50, 200, 1, 1] // 1, ()), table, fed(table))


def test_typographic_signs_give_what_predict_gives_and_an_unreadable_cell_gives_nothing():
    columns = {"disease": {"values": ["colitis", "Crohn's"]}, "change": {"values": [-1, 0, 1000]}}
    study = Study(name="s", data={"labels": [0, 1], "columns": columns}, encoder="curves")
    model = untrained(study, np.float32([[0, 0], [1, 1], [0, 2]]))
    table = {"disease": ["Crohn\u2019s", "colitis", "Crohn's"], "change": ["0", "\u22121", "1e3"]}
    check(model, table, fed(table))
    table = {"disease": ["colitis", "\U0001d41colitis", "colitis"], "change": ["10e2", "0", "1,000"]}
    assert np.isnan(session_of(model).run(None, fed(table))[0]).tolist() == [[1, 1], [1, 1], [0, 0]]


def test_vectors():
    study = Study(name="s", data={"labels": [0, 1]}, encoder={"kind": "vectors", "length": 5, "bound": 2})
    rows = np.random.default_rng(0).normal(size=(50, 5)).astype(np.float32)
    rows[0], rows[1, 2], rows[2, 0] = np.nan, np.nan, 1e6
    check(untrained(study, rows), rows, fed({f"x{n}": rows[:, n] for n in range(5)}))


def test_the_command_exports_a_regression_with_its_interactions(tmp_path, capsys):
    study, records = patients.study(), patients.patients(30_000)
    model = train(patients.releases(study, records, epsilon=8))
    network = Regression(model.network.sizes, [(0, 5), (9, 16)])  # As earlier versions fitted them.
    network.weights = torch.cat([model.network.weights[:, :2], model.network.weights], 1)
    model = replace(model, network=network)
    replace(model, study=study.model_copy(update={"threshold": 0.2})).save(tmp_path / "model.safetensors")
    assert run_here("dpvger", "export", tmp_path, "--out", tmp_path / "new" / "m.onnx") == 0
    assert "NOT PRIVATE" in capsys.readouterr().err
    table = dict(zip(study.data.columns, records.values[:500].T, strict=True))
    for name in ("ward", "sex"):
        table[name] = np.array(study.data.columns[name].categories)[table[name].astype(int)].tolist()
    session = onnxruntime.InferenceSession(tmp_path / "new" / "m.onnx")
    np.testing.assert_allclose(
        session.run(None, fed(table))[0], model.predict(table).probabilities, atol=2e-5
    )
    assert session.run(None, {name: cells[:0] for name, cells in fed(table).items()})[0].shape == (0, 2)
    facts = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["labels"], facts["threshold"], facts["private"]) == (["well", "ill"], {"ill": 0.2}, False)

    assert run_here("dpvger", "export", tmp_path, "--out", tmp_path / "model.safetensors") == 2
    assert run_here("dpvger", "export", tmp_path / "new", "--out", tmp_path / "m.onnx") == 2


def test_an_encoder_that_cannot_be_exported_is_named():
    study = Study(name="s", data={"labels": [0, 1], "image": {"height": 8, "width": 8}}, encoder="dct")
    outside = study.encoder.model_copy(update={"kind": "thumbnail"})
    model = Model(study.model_copy(update={"encoder": outside}), None, {}, True, {})
    with pytest.raises(InputError, match="run: the encoder thumbnail cannot be exported"):
        as_onnx(model, "run")
