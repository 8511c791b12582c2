import numpy as np
import pytest
import torch
from pydantic import ValidationError

from dpvger import Study
from dpvger.base.devices import CPU
from dpvger.encoders.choice import blocks_of, encoder_of

COLUMNS = {
    "age": {"min": 20, "max": 80, "typical": 60},
    "lactate": {"min": 0.5, "max": 32, "scale": "log"},
    "ward": {"values": ["east", "west", "day"]},
    "sex": {"values": ["F", "M"]},
}
ROWS = np.float32([[65, 4, 2, 0], [20, 32, 0, 1], [np.nan] * 4])


def study(columns=COLUMNS, encoder="curves", labels=(0, 1)):
    return Study(name="x", encoder=encoder, data={"labels": labels, "columns": columns})


def test_a_row_decodes_to_itself_with_its_missing_cells():
    coder = encoder_of(study())
    np.testing.assert_allclose(coder.decode(coder.encode(ROWS, CPU)), ROWS, rtol=1e-5)


def test_any_cell_is_clamped_and_touches_its_own_row_alone():
    coder = encoder_of(study())
    wild = coder.encode(np.float32([[-np.inf, 1e30, 0, 1], [1e30, 0, 0, 0], [80, -3, 0, 0], ROWS[0]]), CPU)
    tame = coder.encode(np.float32([ROWS[1], [80, 0.5, 0, 0], [80, 0.5, 0, 0], ROWS[0]]), CPU)
    torch.testing.assert_close(wild, tame)
    torch.testing.assert_close(wild[3:], coder.encode(ROWS[:1], CPU))


@pytest.mark.parametrize(
    ("encoder", "meanings"),
    [
        ("table", ["TREND", "TREND BEND BEND BEND BEND", "LEVEL LEVEL LEVEL", "LEVEL LEVEL"]),
        (
            "curves",
            ["TREND BEND BEND FLAG", "TREND BEND BEND BEND FLAG", "LEVEL LEVEL LEVEL FLAG", "LEVEL FLAG"],
        ),
    ],
)
def test_a_block_says_which_entries_its_column_moves_and_what_they_mean(encoder, meanings):
    given = study({**COLUMNS, "lactate": {"min": 0.5, "max": 32, "bins": 5}}, encoder)
    coder, blocks = encoder_of(given), blocks_of(given).values()
    assert [" ".join(term.name for term in block.terms) for block in blocks] == meanings
    for place, block in enumerate(blocks):
        rows = np.tile(ROWS[0], (3, 1))
        rows[:, place] = ROWS[:, place]
        vectors = coder.encode(rows, CPU)
        assert torch.equal(vectors[:, block.span], block.encode(torch.tensor(ROWS[:, place])))
        vectors[:, block.span] = 0
        assert (vectors == vectors[0]).all()
    assert not blocks_of(study({}, {"kind": "vectors", "length": 2, "bound": 1}))


def test_on_a_log_scale_equal_ratios_are_equal_steps():
    logged, plain = study({"x": COLUMNS["lactate"]}), study({"x": {"min": -1, "max": 5}})
    powers = np.float32([[-1], [0.5], [4]])
    vectors = encoder_of(logged).encode(2**powers, CPU)
    torch.testing.assert_close(vectors, encoder_of(plain).encode(powers, CPU))
    assert logged.digest != study({"x": {"min": 0.5, "max": 32}}).digest


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"columns": {"x": {"min": 0, "max": 9, "scale": "log"}}}, "no logarithm"),
        ({"columns": {"x": {"min": 1, "max": 9, "scale": "root"}}}, "log or linear"),
        ({"columns": {"x": {"values": [1, 2], "scale": "log"}}}, "is for numbers"),
        ({"encoder": "table"}, "cannot use `scale: log` of the column lactate"),
        ({"columns": {f"x{n}": COLUMNS["sex"] for n in range(201)}}, "at most 200 columns"),
        ({"columns": {"x": {"values": range(1000)}}}, "at most 1,000 terms"),
        ({"labels": range(51)}, "at most 50 labels"),
    ],
)
def test_a_study_that_cannot_work_is_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        study(**given)
