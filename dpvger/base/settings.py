"""The base of everything that users configure."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from dpvger.errors import suggest

_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
Given = TypeVar("Given", bound="Settings")
Made = TypeVar("Made")


class Settings(BaseModel):
    """Immutable, and strict about keys: a misspelt privacy setting must never be ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and not given.keys() <= (known := cls.__pydantic_fields__).keys():
            for key in given:
                if key not in known and str(key)[:1].isdigit() and given[key] is None:
                    raise problem_at(str(key), "unknown key. Write decimals with a point, as in 0.5.")
                if key not in known:
                    raise problem_at(str(key), f"unknown key. {suggest(str(key), known)}")
        return given


def kept_for_latest(function: Callable[[Given], Made]) -> Callable[[Given], Made]:
    """A cache for settings, which have no hash. Callers share the result, and must not change it."""
    kept: list[tuple[Given, Made]] = []

    @wraps(function)
    def cached(given: Given) -> Made:
        found = next((each for each in kept if each[0] is given), None) or (given, function(given))
        kept[:] = [found]
        return found[1]

    return cached


def problem_at(key: str, text: str) -> PydanticCustomError:
    """For a validator to raise about one key under its own; `key` may be dotted, as in `sites.1.share`."""
    return PydanticCustomError("at_key", "{key}: {text}", {"key": key, "text": text})


@lru_cache(maxsize=4096)  # Every roster names every member.
def _folder_safe(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    letters = "".join(c for c in name if not unicodedata.category(c).startswith("M"))
    fits = re.fullmatch(r"\w([\w .-]*[\w-])?", letters) and len(name.encode()) <= 100
    if not fits or _WINDOWS_DEVICES.fullmatch(name):
        raise ValueError(
            f"{name!r} is not safe as a folder name. Use up to 100 letters, digits, '_', '-', '.' and "
            "spaces, starting and ending with a letter or digit."
        )
    return name


Name = Annotated[str, AfterValidator(_folder_safe)]
"""A study's or a site's name, which becomes part of a path."""
