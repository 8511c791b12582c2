"""`spelling.Lookup` as regular expressions. ONNX cannot rewrite a string, but it can match one.

So each of a lookup's keys becomes a pattern for all the cells that would be rewritten to that key.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from itertools import groupby, permutations

import numpy as np

from dpvger.export.graph import Graph, Value
from dpvger.studies.schema import Column, Schema
from dpvger.studies.spelling import SIGNS, Lookup, signs_key, tidy, value_key

UNLISTED = -1
_INVISIBLE = r"\x00-\x08\x0e-\x1b\x7f\xad\x{200b}-\x{200f}\x{202a}-\x{202e}\x{2060}\x{feff}"
_SPACE = r"\pZ\t-\r\x1c-\x1f\x85"
_GAP = f"[{_SPACE}{_INVISIBLE}]*"
_SPACED_SIGNS = "<>=+/%-"
_NUMBER = re.compile(r"(-?)(\d+)\.?(\d*)", re.ASCII)
_NUMERAL = re.compile(r"[+-]?[\d.,' \u2019]+").fullmatch
_SCRIPTS_END = 0x40000  # No script has a character beyond.
_STROKE = "\u0338"  # As in ≠.


def category(graph: Graph, name: str, column: Column, schema: Schema) -> Value:
    """The position of each cell's category, or NaN, as `data.cells.read_column` gives it."""
    assert column.values is not None
    given = graph.input(name, object, 1)
    missing = ("", *schema.missing, *column.missing)
    # Every cell gets a spreadsheet's ="..." wrapper, so that no pattern has to be written twice.
    opening, closing = (graph.constant(text, object) for text in ('="', '"'))
    wrapped = opening.op("StringConcat", given).op("StringConcat", closing)
    cells = _matches(given, "(?s:.*)").op("Where", given, wrapped)
    found = _find(cells, column.values.values())
    if column.other:
        # A cell that is missing stays unlisted, and one that cannot be read stays NaN.
        place = _find(cells, [missing])
        other = place.op("Equal", UNLISTED).op("Where", len(column.values), place + UNLISTED)
        found = found.op("Equal", UNLISTED).op("Where", other, found)
    strange = _matches(cells, f"(?s:.*(?:[^{_known()}]|[{_INVISIBLE}]\\pM|[<=>]{_STROKE}|\\d{{41}}).*)")
    graph.refusals.append(strange.op("Or", found.op("IsNaN")))
    return found.op("Equal", UNLISTED).op("Where", np.nan, found)


def _find(cells: Value, groups: Iterable[Iterable[str]]) -> Value:
    """`Lookup.find`, step for step: a cell's group, or UNLISTED, or NaN if the patterns cannot tell."""
    lookup = Lookup(groups)
    # The last step alone settles all other texts.
    texts = [it for it in lookup.exact if lookup.signed[signs_key(it)] is None or _NUMERAL(value_key(it))]
    loose = {key: lookup.loose[key] for key in map(value_key, texts)}
    exact = _group(cells, {text: lookup.exact[text] for text in texts}, _EXACT.pattern)
    plain, grouped = _group(cells, loose, _plain), _group(cells, loose, _grouped)
    either, least = plain.op("Max", grouped), plain.op("Min", grouped)
    agreed = least.op("Equal", UNLISTED).op("Or", least.op("Equal", either)).op("Where", either, UNLISTED)
    loosely = either.op("Equal", UNLISTED).op("Where", _group(cells, lookup.signed, _signed), agreed)
    if any(map(_NUMBER.fullmatch, loose)):
        loosely = _odd_exponent(cells).op("Where", np.nan, loosely)
    return exact.op("Equal", UNLISTED).op("Where", loosely, exact)


def _group(cells: Value, keys: Mapping[str, int | None], pattern: Callable[[str], str | None]) -> Value:
    """The group of the key that each cell is written for. A key of several groups belongs to none."""
    found = cells.graph.constant([[UNLISTED]])
    for key, group in keys.items():
        if group is not None and (written := pattern(key)) is not None:
            found = _matches(cells, written).op("Where", group, found)
    return found


def _matches(cells: Value, pattern: str) -> Value:
    opening, closing = _EXACT.pattern('="'), _EXACT.pattern('"')
    whole = _GAP.join(["", opening, f"(?:{pattern})", closing, ""])
    return cells.op("RegexFullMatch", pattern=whole)


class _Spellings:
    """All the ways to write a key, for a step that tidies a cell and then applies `fold`.

    Spaces beside one of the `spaced` signs do not count.
    """

    def __init__(self, fold: Callable[[str], str], spaced: str = "") -> None:
        self._fold, self._spaced = fold, spaced
        self._written = cache(self._halves)

    def pattern(self, key: str) -> str:
        """Accents on one letter may come in any order that Unicode holds to be the same."""
        parts = re.split(f"(.[{_accents()}]{{2,4}})", _decomposed(key))
        for place in range(1, len(parts), 2):
            orders = {parts[place][0] + "".join(each) for each in permutations(parts[place][1:])}
            same = sorted(each for each in orders if _decomposed(each) == parts[place])
            parts[place] = _either(map(self._written, same))
        parts[::2] = map(self._written, parts[::2])
        return "".join(parts)

    def _halves(self, key: str) -> str:
        """One character may stand for several, as ß does for ss. Cutting where fewest do keeps this short."""
        if len(key) <= 1:
            return key and self._character(key)
        sources = _sources(self._fold)
        spans = [
            (a, b) for a in range(len(key)) for b in range(a + 2, len(key) + 1)[:20] if key[a:b] in sources
        ]
        crossing = {cut: [(a, b) for a, b in spans if a < cut < b] for cut in range(1, len(key))}
        cut = min(crossing, key=lambda cut: (len(crossing[cut]), abs(2 * cut - len(key))))
        ways = [self._written(key[:cut]) + self._written(key[cut:])]
        for a, b in crossing[cut]:
            ways.append(self._written(key[:a]) + self._character(key[a:b]) + self._written(key[b:]))
        return _either(ways)

    def _character(self, piece: str) -> str:
        if piece == " ":
            return f"{_GAP}[{_SPACE}]{_GAP}"
        first, last = (piece[end] in self._spaced for end in (0, -1))
        written = _class_of(_sources(self._fold).get(piece, "") + piece * (len(piece) == 1))
        return f"{_GAP if first else f'[{_INVISIBLE}]*'}[{written}]{_GAP * last}"


_EXACT, _ANY_CASE = _Spellings(str), _Spellings(str.casefold)
_ANY_SIGNS = _Spellings(lambda text: text.casefold().translate(SIGNS), _SPACED_SIGNS)


def _signed(key: str) -> str:
    return _ANY_SIGNS.pattern(key) + _filled("<.>?") * bool(re.search(r"\w$", key))


def _plain(key: str) -> str:
    """A text in any case, or a number with any zeros, either decimal mark, or a power of ten."""
    if not (number := _NUMBER.fullmatch(key)):
        return _ANY_CASE.pattern(key)
    if key == "0":
        zero = "(?:<0>+(?:MARK<0>*)?|MARK<0>+)"
        return _filled(f"SIGN?{zero}(?:<e>SIGN?DIGIT{{1,2}})?|<false>")
    sign, whole, fraction = number.groups()
    digits = (whole + fraction).lstrip("0")
    power, digits = len(digits) - len(fraction) - 1, digits.rstrip("0")
    exponent = (
        f"{'<->' if power < 0 else '<+>?' if power else 'SIGN?'}{'<0>?' * (abs(power) < 10)}<{abs(power)}>"
    )
    forms = [f"<0>*<{whole.lstrip('0')}>{_decimals(fraction)}"]
    forms += [f"<{digits[0]}>{_decimals(digits[1:])}<e>{exponent}"] * (abs(power) < 100)
    return _filled(("<->" if sign else "<+>?") + _either(forms) + "|<true>" * (key == "1"))


def _grouped(key: str) -> str | None:
    """A number with marks between its thousands."""
    if not (number := _NUMBER.fullmatch(key)) or len(number[2]) < 4:
        return None
    sign, whole, fraction = number.groups()
    forms = [
        f"<{format(int(whole), ',').replace(',', mark)}>"
        + _decimals(fraction, {",": "<.>", ".": "<,>"}.get(mark, "MARK"))
        for mark in ",. '\u2019"
    ]
    return _filled(("<->" if sign else "<+>?") + _either(forms))


def _odd_exponent(cells: Value) -> Value:
    """As in 10e2 and 0.1e4. Programs write 1e3, and patterns for all the other forms would be too long."""
    mantissas = ("(?:DIGIT+(?:MARKDIGIT*)?|MARKDIGIT+)", "<0>*(?:MARK<0>*)?|NONZERO(?:MARKDIGIT*)?")
    some, usual = (_matches(cells, _filled(f"SIGN?(?:{it})<e>SIGN?DIGIT{{1,2}}")) for it in mantissas)
    return some.op("And", usual.op("Not"))


def _decimals(digits: str, mark: str = "MARK") -> str:
    return f"{mark}<{digits}><0>*" if digits else f"(?:{mark}<0>*)?"


def _filled(template: str) -> str:
    """Here <text> is any way to write that text, and a word in capitals is a class of characters."""
    words = {"MARK": ".,", "SIGN": "+-", "DIGIT": "0123456789", "NONZERO": "123456789"}
    return re.sub(
        f"<(.*?)>|{'|'.join(words)}",
        lambda it: f"(?:{'|'.join(map(_ANY_CASE.pattern, words.get(it[0], [it[1]])))})",
        template,
    )


def _decomposed(text: str) -> str:
    """Letters apart from their accents. A struck sign stays whole, as spaces beside it count."""
    parts = unicodedata.normalize("NFKD", text)
    return re.sub(f"[<=>]{_STROKE}", lambda it: unicodedata.normalize("NFC", it[0]), parts)


def _either(patterns: Iterable[str]) -> str:
    return reduce(lambda some, other: f"(?:{some}|{other})", patterns)


def _class_of(characters: Iterable[str]) -> str:
    """The inside of a character class, in ranges."""
    runs = groupby(enumerate(sorted(set(map(ord, characters)))), lambda pair: pair[1] - pair[0])
    ends = ([code for _, code in run] for _, run in runs)
    return "".join(rf"\x{{{run[0]:x}}}" + rf"-\x{{{run[-1]:x}}}" * (len(run) > 1) for run in ends)


@cache
def _characters() -> list[str]:
    """The visible characters that patterns know. Mathematical alphabets and the like would treble them."""
    visible = filter(str.isprintable, map(chr, range(_SCRIPTS_END)))
    return [each for each in visible if each < "\U00010000" or unicodedata.is_normalized("NFKC", each)]


@cache
def _known() -> str:
    return _class_of(_characters()) + _SPACE + _INVISIBLE


@cache
def _accents() -> str:
    return "".join(filter(unicodedata.combining, _characters()))


@cache
def _sources(fold: Callable[[str], str]) -> dict[str, str]:
    """For a decomposed text, the other characters that become it."""
    sources: dict[str, str] = defaultdict(str)
    for each in _characters():
        if unicodedata.category(each) != "Lo" or not unicodedata.is_normalized("NFKD", each):
            sources[_decomposed(fold(tidy(f"|{each}|")[1:-1]))] += each
    return dict(sources)
