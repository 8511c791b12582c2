from typing import Any

import pytest
from pydantic import BaseModel

from dpvger.base.yaml_file import load_settings
from dpvger.errors import InputError


class Tree(BaseModel):
    columns: dict[str, dict[str, Any]]
    sites: list[dict[str, Any]]


@pytest.fixture
def changed(tmp_path):
    path = tmp_path / "file.yaml"
    path.write_text("columns: {bp: {}, bp.sys: {}, Na..mmol.L.: {}, it's: {}}\nsites: [St. Mary, south]")
    return lambda override: load_settings(path, Tree, [override])


@pytest.mark.parametrize(
    ("key", "column"),
    [
        ("bp", "bp"),
        ("bp.sys", "bp.sys"),
        ("Na..mmol.L.", "Na..mmol.L."),
        ("it's", "it's"),
        ('"bp.sys"', "bp.sys"),
        ("'new.one'", "new.one"),
        ('"age>=65"', "age>=65"),
    ],
)
def test_a_key_names_a_column_with_dots(changed, key, column):
    columns = changed(f"columns.{key}.max=a.b=c").columns
    assert {name: own for name, own in columns.items() if own} == {column: {"max": "a.b=c"}}
    assert changed(f"columns.{key} = {{min: 1}}").columns[column] == {"min": "1"}


def test_quotes_pick_the_shorter_name_and_a_site_may_have_a_dot_too(changed):
    assert changed('columns."bp".sys=1').columns["bp"] == {"sys": "1"}
    assert changed("sites.St. Mary.share=2").sites[0] == {"name": "St. Mary", "share": "2"}


@pytest.mark.parametrize("override", ["columns.bp", "=1", " =1"])
def test_a_change_needs_a_key_and_a_value(changed, override):
    with pytest.raises(InputError, match="write KEY=VALUE"):
        changed(override)
