"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the file, the place, the cause and a remedy; commands exit with 2."""


class NoColumn(InputError):
    """A file that lacks a wanted column."""


class NoHeader(NoColumn):
    """A file that has none of the wanted columns, such as the rest of one that was written in parts."""


class Failure(RuntimeError):
    """Work that could not be finished, through no fault of the input. Commands print it and exit with 1."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A remedy for a word that is none of `choices`."""
    known = list(choices)
    if close := get_close_matches(word.casefold(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known[:30])}{', ...' if len(known) > 30 else ''}."
