"""Kinds of encoder and generator: the built-in ones, and those that other packages offer as entry points.

Only `allow_plugins` imports outside code, and only a party's own file, command line or program calls it.
A study, release, model or message that names a kind finds it already loaded, or is refused.
"""

from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from dpvger.base.settings import Settings
from dpvger.errors import InputError, suggest

GROUPS = {"encoder": "dpvger.encoders", "generator": "dpvger.generators"}


class KindSettings(Settings):
    """A kind is a subclass. Its fields are the keys that users may set, its class variables what it can do.

    `code` says where the work is done, as "module" or "module:name". It is imported on first use.
    """

    role: ClassVar[str]
    code: ClassVar[str]

    kind: str = Field(max_length=40)

    @property
    def outside_code(self) -> str | None:
        """How a receipt names this kind and its package. None for a built-in kind."""
        return None if self._built_in() else _loaded[self.role, self.kind][1]

    @classmethod
    def _built_in(cls) -> bool:
        return cls.__module__.startswith("dpvger.")

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Only Ray pickles settings, from a simulation to its own workers, which need the same kinds."""
        super().__setstate__(state)
        if not self._built_in():
            allow_plugins(self.kind)


_loaded: dict[tuple[str, str], tuple[type[Any], str]] = {}  # By role and name: the class, and whose it is.


def allow_plugins(*names: str) -> None:
    """Imports encoders and generators of other packages, so that this process can use them by name.

    They are trusted code: they see records, and the privacy guarantee holds only if they keep its rules.

    Args:
        names: Names of entry points in the groups `dpvger.encoders` and `dpvger.generators`.

    Raises:
        InputError: No installed package offers such a kind, two do, or it cannot be loaded.
    """
    for name in (name for name in names if name not in allowed_plugins()):
        offers = [(role, each) for role, group in GROUPS.items() for each in entry_points(group=group)]
        found = [(role, each) for role, each in offers if each.name == name]
        if not found:
            remedy = suggest(name, [each.name for _, each in offers]) if offers else "Install its package."
            raise InputError(f"no installed package offers an encoder or a generator {name!r}. {remedy}")
        if len(found) > len(dict(found)):
            raise InputError(f"two installed packages offer {name!r}. Uninstall one of them.")
        for role, each in found:
            assert each.dist is not None
            whose = f"{role} {name} ({each.dist.name} {each.dist.version})"
            try:
                kind = each.load()
            except Exception as error:
                raise InputError(
                    f"the {whose} cannot be loaded ({error!r}). Mend or reinstall it."
                ) from error
            if getattr(kind, "role", None) != role or not hasattr(kind, "code"):
                raise InputError(
                    f"the {whose} is no subclass of dpvger.plugin.{role.title()}Kind that sets `code`. "
                    "Correct its entry point."
                )
            _loaded[role, name] = kind, whose


def allowed_plugins() -> list[str]:
    return sorted({name for _, name in _loaded})


K = TypeVar("K", bound=KindSettings)


class Registry(Mapping[str, type[K]], Generic[K]):
    """The kinds of one role that this process may use, by name. A plug-in never displaces a built-in one."""

    def __init__(self, *built_in: type[K]) -> None:
        self.built_in: dict[str, type[K]] = {each.model_fields["kind"].default: each for each in built_in}
        self._role = built_in[0].role

    def _kinds(self) -> dict[str, type[K]]:
        outside = {name: kind for (role, name), (kind, _) in _loaded.items() if role == self._role}
        return self.built_in | {name: kind for name, kind in outside.items() if name not in self.built_in}

    def __getitem__(self, name: str) -> type[K]:
        return self._kinds()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds())

    def __len__(self) -> int:
        return len(self._kinds())

    def named(self, name: str) -> type[K]:
        """Raises ValueError, with a remedy, for a kind that is unknown or not allowed. Imports nothing."""
        if name in self:
            return self[name]
        if name in entry_points(group=GROUPS[self._role]).names:
            raise ValueError(
                f"the {self._role} {name!r} is outside code that is not allowed here. If you trust it, add "
                f"`plugins: [{name}]` to your scenario, site.yaml or server.yaml; for other commands, run "
                f"`dpvger --plugin {name} ...`; in Python, call dpvger.allow_plugins({name!r})."
            )
        raise ValueError(f"unknown kind {name!r:.60}. {suggest(name[:60], self)}")

    def parse(self, given: Any) -> Any:
        """A field's validator. Reads `encoder: dct` as `encoder: {kind: dct}`."""
        keys = {"kind": given} if isinstance(given, str) else given
        if isinstance(keys, KindSettings):
            self.named(keys.kind)
        if not isinstance(keys, Mapping):
            return keys
        if "kind" not in keys:
            raise ValueError("does not say which kind it is. Add the key `kind`.")
        return self.named(str(keys["kind"])).model_validate(dict(keys))


def _allowing(names: tuple[str, ...]) -> tuple[str, ...]:
    allow_plugins(*names)
    return names


Plugins = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given or ()),
    AfterValidator(_allowing),
]
"""A field that loads the kinds that it lists. It goes before any field that names a kind."""


class OwnFile(Settings):
    """A file that its reader wrote, and that may therefore allow outside code. Never a study."""

    plugins: Plugins = ()
