"""The graph reads a category as the readers of files do, however it is spelt."""

import random
import unicodedata

import numpy as np
import onnxruntime
import pytest

from dpvger.data.cells import read_column
from dpvger.export.categories import category
from dpvger.export.graph import Graph
from dpvger.studies.schema import Schema

WORDS = [
    *("Crohn's", '5" "tall"', "Straße", "first class", ">=90", "70-79", "a/b +", "n.a.", "m²", "µg", "½"),
    *("Café noir", "Việt", "İl", "ΟΔΟΣ", "서울", "ガン", "x.y*", "a≠b", "ssssssssssssssssssssssss", "-ve"),
]
NUMBERS = ["0", "1", "-2", "0.5", "0.025", "1000", "-12345.6", "100000", "1,000,000", "123412341234123412"]
CLASHES = ["a", "A", "250.1", "250.10", "<5", "< 5", "home", "home.", "12E4", "120000", "true", "1"]
OTHER_FORMS = [
    *(
        "",
        "NA",
        "n/a",
        "-9",
        "TRUE",
        "False",
        "-0",
        ".0",
        "0.00e+00",
        "1e3",
        "1.0E+03",
        "1e+05",
        "5e-1",
        "1e6",
    ),
    *("2.5e-02", "-1.23456e4", "1,000", "1.000", "1 000", "1'000", "1\u2019000,0", "-12.345,60", "-12,345,6"),
    *(
        "1.000.000",
        "1000000",
        "01",
        "1.",
        ",50",
        "+1",
        "1e-0",
        "2",
        "10",
        ".",
        "e3",
        "250.100",
        "1.2e5",
        "m2",
    ),
]
SWAPS = [
    *(("'", "\u2019"), ('"', "\u201d"), ("-", "\u2212"), ("-", "\u2013"), ("-", "\u2011"), ("-", " - ")),
    *(
        (">=", "≥"),
        ("=", "= "),
        ("/", " /"),
        (" ", "\u00a0"),
        (" ", " \t"),
        (" ", ""),
        ("ß", "ss"),
        ("ss", "ß"),
    ),
    *(
        ("fi", "ﬁ"),
        ("st", "ﬆ"),
        ("²", "^2"),
        ("µ", "μ"),
        ("ệ", "ê\u0323"),
        (".", ","),
        ("12", "⑫"),
        ("≠", " ≠"),
    ),
]


def respelt(text, chance):
    for _ in range(chance.randrange(4)):
        place = chance.randrange(len(text) + 1)
        front, back = text[:place], text[place:]
        text = chance.choice(
            [
                *[text.replace(*swap, 1) for swap in SWAPS if swap[0] in text],
                *(text.upper(), text.lower(), unicodedata.normalize("NFD", text), f" {text}\n", f"{text}."),
                front + chance.choice("\u200b\ufeff\u00ad\x01\u202a") + back,
                front + chance.choice(" 0.,'x") + back,
                front + "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in back),
                front + back[1:],
                f"'{text}",
            ]
        )
    return f'="{text}"' if chance.random() < 0.1 else text


@pytest.mark.parametrize("other", [False, True])
@pytest.mark.parametrize("values", [WORDS, NUMBERS, CLASHES], ids=["words", "numbers", "clashes"])
def test_any_spelling_is_read_as_in_a_file(values, other):
    schema = Schema(
        labels=[0, 1], missing=["NA", "n/a", -9], columns={"x": {"values": values, "other": other}}
    )
    chance, column, graph = random.Random(0), schema.columns["x"], Graph()
    usual = values + OTHER_FORMS
    cells = usual + [respelt(chance.choice(chance.choice([values, usual])), chance) for _ in range(5000)]
    # Missing becomes -1, since NaN is the graph's refusal.
    found = category(graph, "x", column, schema)
    file = graph.model(found.op("IsNaN").op("Where", -1, found), 1).SerializeToString()
    found = onnxruntime.InferenceSession(file).run(None, {"x": np.array(cells, object)[:, None]})[0][:, 0]
    expected, refused = np.nan_to_num(read_column(cells, column, schema, ".")[0], nan=-1), np.isnan(found)
    assert not [(cells[at], found[at], expected[at]) for at in np.flatnonzero((found != expected) & ~refused)]
    assert not refused[: len(usual)].any()
    assert refused.mean() < 0.05
    assert set(found) >= set(range(len(column.categories)))
