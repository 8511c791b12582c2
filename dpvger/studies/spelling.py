"""The many ways in which people and programs write one value. Each function sees a single cell."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from dpvger.base.disk import OR_WINDOWS

MAX_ID_LENGTH = 64
SIGNS = str.maketrans(
    {**dict.fromkeys("≤⩽≦", "<="), **dict.fromkeys("≥⩾≧", ">=")}
    | dict(zip("\u2010\u2013\u2014\u2018\u2019\u201c\u201d", "---''\"\"", strict=True))
)

_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,80}|\d{1,40}[.,]\d{0,40}|[.,]\d{1,40})(e[+-]?\d\d?)?", re.ASCII)
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([,. '\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d*))?", re.ASCII)
_THREE_PLACES = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?([eE])\+(\d\d)", re.ASCII)
_NOT_DIGITS = str.maketrans({"\u2212": "-", **{mark: f"^{mark}" for mark in "⁰¹²³⁴⁵⁶⁷⁸⁹"}})
_CODE = re.compile(r"\d+(\.\d+)?", re.ASCII)
_WORD = re.compile(rf"[A-Za-z][\w-]{{0,{MAX_ID_LENGTH - 1}}}", re.ASCII).fullmatch
_NO_ID = re.compile(
    r"[\W_]*(n[./]?a|nan|nat|null|nil|none|unknown|missing|undefined|blank|empty|not available)[\W_]*|[\W_]*"
    r"|\\n|\.[a-z]|na_(character|integer|real)_|#(ref!|value!|div/0!|name\?|num!|spill!|calc!|nv)"
)
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?", re.ASCII)
# Some spreadsheets split a line at semicolons or tabs, so a cell can also begin after one.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"\0]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_TRUTH = {"true": "1", "false": "0"}


def as_text(value: Any, decimal: str | None = None) -> str:
    """A typed cell as a text file with this decimal mark would hold it. None and NaN are empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode("utf-8", OR_WINDOWS)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    text = "" if value is None else str(value)
    if decimal == "," and isinstance(value, float | np.floating | Decimal):
        text = text.replace(".", ",")
    return "" if text in ("nan", "NaN", "NaT", "<NA>") else text


def as_measure(value: Any, decimal: str | None = None) -> str:
    """`as_text` for a column of numbers: a typed 1.234 gains a zero, so that it cannot pass for 1234."""
    text = as_text(value, decimal)
    return f"{text}0" if not isinstance(value, str | bytes) and _THREE_PLACES.fullmatch(text) else text


def tidy(text: str) -> str:
    """Without stray spaces, invisible characters or a spreadsheet's ="..." wrapper; accents composed."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFKC", text.translate(_NOT_DIGITS))
        text = "".join(c for c in text if c.isprintable() or c.isspace())
    text = " ".join(text.split())
    return text[2:-1].strip() if text.startswith('="') and text.endswith('"') else text


def inert(text: str) -> str:
    """Text that no spreadsheet will run as a formula."""
    return text if text.isalnum() or _NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def name_key(name: str) -> str:
    """Equal for `Weight (kg)` and `weight_kg`."""
    folded = tidy(name).casefold()
    return "".join(filter(str.isalnum, folded)) or folded


def value_key(text: str) -> str:
    """Equal for `Home` and `home`, and for `1`, `01`, `1.0`, `1,0` and `TRUE`."""
    text = tidy(text).casefold()
    if not _PLAIN_NUMBER.fullmatch(text):
        return _TRUTH.get(text, text)
    number = Decimal(text.replace(",", "."))
    digits = f"{number:f}" if number else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def id_key(text: str) -> str | None:
    """One spelling per id, or None if a spreadsheet has rounded digits away, as in 1.23457E+11.

    The guarantee is per key. One id that is spelt in two ways would pay twice, and is far commoner than
    two ids that differ only in spelling, which are protected only together. So this merges freely.
    Sites keep hashes of these keys: a change here makes returning patients look new.
    """
    if text.isascii() and text.isdigit() and len(text) <= MAX_ID_LENGTH:
        return text.lstrip("0") or "0"
    if _WORD(text):
        return _TRUTH.get(key := text.lower(), key)
    text = tidy(text).removeprefix("'")
    # R writes the exact id 100000 as 1e+05, while spreadsheets round with a capital E.
    found = _SCIENTIFIC.fullmatch(text)
    if set(text) == {"#"} or (found and int(found[3]) > max(10 * (found[2] == "e"), len(found[1] or ""))):
        return None
    key = value_key(_ungrouped(text) or text)
    return key if len(key) <= MAX_ID_LENGTH else hashlib.sha256(key.encode()).hexdigest()[:32]


def is_no_id(key: str) -> bool:
    """Whether an `id_key` is how a database, a spreadsheet or a clerk writes that there is none."""
    return bool(_NO_ID.fullmatch(key))


def number_readings(text: str, decimal: str, certain: bool) -> tuple[float, ...]:
    """What `text` may mean: nothing, one number, or for the likes of `1,234` two, the smaller first.

    `decimal` is the file's usual decimal mark. Unless that is `certain`, either mark may be either.
    """
    text = tidy(text).casefold()
    if _THREE_PLACES.fullmatch(text):
        small, large = float(text.replace(",", ".")), float(text[:-4] + text[-3:])
        return (small, large) if not certain else (small,) if text[-4] == decimal else (large,)
    try:
        number = float(_ungrouped(text) or _TRUTH.get(text, text).replace(",", "."))
    except ValueError:
        return ()
    return () if math.isnan(number) or "_" in text else (number,)


def _ungrouped(text: str) -> str | None:
    found = _GROUPED.fullmatch(text)
    return found and f"{found[1].replace(found[2], '')}.{found[3] or 0}"


def signs_key(text: str) -> str:
    """Equal for `>=90` and `≥ 90`, for `70-79` and `70 - 79`, and for `home` and `home.`."""
    text = re.sub(r"(?<=\w)\.$", "", tidy(text).casefold().translate(SIGNS))
    return re.sub(r" ?([<>=+/%-]) ?", r"\1", text)


class Lookup:
    """Finds the group that a text belongs to.

    The exact spelling comes first, so a schema may tell `a` from `A`, or `250.1` from `250.10`.
    A text is also found as `inert` writes it, so that a study reads the files that are written for it.
    """

    def __init__(self, groups: Iterable[Iterable[str]]) -> None:
        listed = [(text, index) for index, group in enumerate(groups) for text in group]
        self.exact = {tidy(spelt(text)): index for spelt in (inert, str) for text, index in listed}
        self.loose: dict[str, int | None] = {}
        self.signed: dict[str, int | None] = {}
        for text, index in self.exact.items():
            for keys, key in ((self.loose, value_key(text)), (self.signed, signs_key(text))):
                keys[key] = index if keys.get(key, index) == index else None

    def find(self, text: str) -> int | None:
        if not self.exact:
            return None
        found = self.exact.get(tidy(text))
        if found is not None:
            return found
        spellings = (text, _ungrouped(tidy(text)) or text)
        groups = {self.loose.get(value_key(each)) for each in spellings} - {None}
        if not groups:
            return self.signed.get(signs_key(text))
        return groups.pop() if len(groups) == 1 else None

    def only_by_zeros(self, text: str) -> bool:
        """Whether `text` is found, yet may be another code, as ICD-9's 389 is not 0389. 389.0 is 389."""
        text = tidy(text)
        plain = _CODE.fullmatch(text) and len(value_key(text).strip("0.").replace(".", "")) >= 3
        return bool(plain) and not {text, text.removesuffix(".0")} & self.exact.keys() and text in self

    def __contains__(self, text: str) -> bool:
        return self.find(text) is not None


def captured(pattern: str, text: str) -> str:
    """The pattern's first group, or its whole match if it has none; empty if it does not match."""
    found = re.search(pattern, text, re.IGNORECASE)
    return (found[min(1, found.re.groups)] or "") if found else ""
