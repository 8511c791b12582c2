"""Reads the YAML that users write, and says where it is wrong.

Every scalar stays text until its setting gives it a type. So `1e-6` is a number where a number belongs,
and `no` or `007` is a name where a name belongs.
"""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from dpvger.base.disk import decoded, read_limited
from dpvger.errors import InputError, suggest

MAX_BYTES = 1 << 20
MAX_NODES = 200_000

Place = tuple[str, ...]
_PART = r"""(?:"[^"]*"|'[^']*'|[^.=]*)"""  # Of a key in --set.
T = TypeVar("T", bound=BaseModel)


def load_settings(path: Path, kind: type[T], overrides: Sequence[str] = ()) -> T:
    """Reads `path` as `kind`, after applying each `KEY=VALUE` of `overrides`."""
    reader = _Reader(str(path))
    data = read_limited(path, MAX_BYTES)
    tree = reader.read(decoded(io.BytesIO(data), data).read())
    if not isinstance(tree, dict):
        raise InputError(f"{path}: holds no settings. Write one `key: value` on each line.")
    origins = {place: f"{path}, line {line}" for place, line in reader.lines.items()}
    for override in overrides:
        place = apply_override(tree, override)
        origins = {other: text for other, text in origins.items() if other[: len(place)] != place}
        # What the change had to create is blamed on it too, such as a budget that now lacks its delta.
        made = [place[:size] for size in range(1, len(place)) if place[:size] not in origins]
        origins |= dict.fromkeys([*made, place], f"{path} with --set {override}")
    return validated(kind, tree, str(path), origins)


def validated(kind: type[T], tree: Any, source: str, origins: dict[Place, str] | None = None) -> T:
    """Checks `tree` as `kind`; the error names `source`, or the nearest of `origins`."""
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        place = _place(first, tree)
        enclosing = (place[:size] for size in range(len(place), 0, -1))
        where = next((origins[key] for key in enclosing if origins and key in origins), source)
        raise InputError(f"{where}: {'.'.join(place)}{': ' if place else ''}{_explain(first)}") from None


def _spaced(text: str) -> str:
    """YAML refuses tabs and no-break spaces where editors and pasted text put them."""
    return "\n".join(line.expandtabs(4).rstrip() for line in text.replace("\xa0", " ").split("\n"))


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.lines: dict[Place, int] = {}
        self.nodes = 0

    def read(self, text: str) -> Any:
        try:
            root = yaml.compose(_spaced(text), Loader=yaml.BaseLoader)
            return None if root is None else self._value(root, ())
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            tabs = " Indent with spaces alone, not tabs." if re.search(r"(?m)^ *\t", text) else ""
            raise InputError(
                f"{self.source}{line}: not valid YAML ({error.problem}). "
                f"Check the indentation, brackets and quotes at and above that place.{tabs}"
            ) from None
        except yaml.YAMLError:
            raise InputError(f"{self.source}: not a text file. Save it as UTF-8 text.") from None
        except RecursionError:
            raise InputError(f"{self.source}: nested without end. Write its aliases out.") from None

    def _value(self, node: yaml.Node, place: Place) -> Any:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise InputError(f"{self.source}: expands to over {MAX_NODES:,} values. Use fewer aliases.")
        self.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*place, str(index))) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self.source}, line {line}: a key must be plain text. Put it in quotes.")
            here = (*place, key.value)
            if key.value in found:
                raise InputError(
                    f"{self.source}, line {line}: {'.'.join(here)}: repeats the key on line "
                    f"{self.lines[here]}. Keep one of the two."
                )
            self.lines[here] = line
            found[key.value] = self._value(value, here)
        return {**found.pop("<<"), **found} if isinstance(found.get("<<"), dict) else found


def apply_override(tree: dict[str, Any], override: str) -> Place:
    found = re.fullmatch(rf"\s*((?:{_PART}\.)*{_PART})\s*=(.*)", override, re.DOTALL)
    if not found or not found[1].strip():
        raise InputError(f"--set {override}: write KEY=VALUE, such as --set privacy.epsilon=2.")
    parts, text = re.findall(rf"({_PART})\.", f"{found[1].strip()}."), found[2]
    place: list[str] = []
    node: Any = tree
    if isinstance(sites := tree.get("sites"), list):
        tree["sites"] = [{"name": site} if isinstance(site, str) else site for site in sites]
    while True:
        part, parts = _next_name(node, parts)
        slot = _slot(node, part, override)
        if not parts:
            node[slot] = _Reader(f"--set {override}").read(text)
            return (*place, str(slot))
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if not isinstance(child, dict | list):
            if child and part not in ("encoder", "generator"):
                raise InputError(
                    f"--set {override}: {part} is {child!r:.40}, which has no parts. Write it out as a list "
                    "or as keys, in the file or with an earlier --set."
                )
            node[slot] = {"kind": child} if child else {}
        node = node[slot]
        place.append(str(slot))


def _next_name(node: Any, parts: list[str]) -> tuple[str, list[str]]:
    """A name may hold dots: a quoted one counts as written, and else the longest that is there already."""
    if quoted := re.fullmatch(r"([\"'])(.*)\1", parts[0], re.DOTALL):
        return quoted[2], parts[1:]
    names = node if isinstance(node, dict) else [item.get("name") for item in node if isinstance(item, dict)]
    size = max((size for size in range(1, len(parts) + 1) if ".".join(parts[:size]) in names), default=1)
    return ".".join(parts[:size]), parts[size:]


def _slot(node: Any, part: str, override: str) -> Any:
    """An entry of a list is picked by its name, or by its position from 0."""
    if isinstance(node, dict):
        return part
    slots = {str(index): index for index in range(len(node))}
    slots |= {
        str(item["name"]): i for i, item in enumerate(node) if isinstance(item, dict) and "name" in item
    }
    if part not in slots:
        raise InputError(f"--set {override}: the list has no entry {part!r}. {suggest(part, slots)}")
    return slots[part]


def _place(error: ErrorDetails, tree: Any) -> Place:
    """The keys that the user wrote, without pydantic's names for the branches of a union."""
    place: list[str] = []
    for position, part in enumerate(error["loc"], start=1):
        in_list = isinstance(tree, list) and isinstance(part, int) and part < len(tree)
        if in_list or (isinstance(tree, dict) and part in tree):
            tree = tree[part]
            place.append(str(part))
        elif error["type"] == "missing" and position == len(error["loc"]):
            place.append(str(part))
    if error["type"] == "at_key":
        place += str(error["ctx"]["key"]).split(".")
    return tuple(place)


def _explain(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    match error["type"]:
        case "at_key":
            return str(context["text"])
        case "value_error":
            return str(context["error"])
        case "missing":
            return "is missing, and has no default. Add it."
        case "model_type" | "dict_type" | "model_attributes_type":
            wanted = "should hold keys and values, as in {key: value}"
        case "path_type":
            wanted = "should be a path"
        case "tuple_type" | "list_type":
            wanted = "should be a list, as in [a, b]"
        case _:
            wanted = error["msg"].removeprefix("Input ").partition(", unable to")[0].partition(", got")[0]
    given = "empty" if error["input"] is None else f"{error['input']!r:.80}"
    return f"{wanted}, but is {given}. Correct it."


def beside(settings: Path, given: Path) -> Path:
    """A path in a settings file starts from that file's own folder."""
    return settings.parent / os.path.expanduser(given)
