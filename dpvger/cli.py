"""The `dpvger` command. A sub-command's module is imported only when that sub-command is asked for."""

from pkgutil import resolve_name
from typing import NoReturn

import click
from typer.core import TyperGroup

from dpvger import __version__
from dpvger.base import console
from dpvger.errors import InputError

COMMANDS = {
    "simulate": ("server.simulate.__main__:main", "Simulates a consortium of sites and its server."),
    "predict": ("server.predict:predict", "Predicts with a run's model."),
    "synthesize": ("server.predict:synthesize", "Writes synthetic rows or images from a run's releases."),
    "explain": ("server.predict:explain", "Shows what each column does, and who the cohort is."),
    "export": ("server.predict:export", "Writes a run's model as one ONNX file."),
    "compare": ("server.compare.__main__:main", "Compares dpvger with other ways to learn from the data."),
    "plan": ("server.planner.__main__:main", "Plots what epsilon, slower releases or more sites buy."),
    "data": ("dpvger.data.__main__:COMMANDS", "Prepares a study's data."),
    "site": ("sites.admin:COMMANDS", "Sets up, runs and looks after a site."),
    "server": ("server.admin:COMMANDS", "Sets up, runs and looks after a server."),
    "federation": ("server.simulate.federation:main", "Tries a real server and real sites on this machine."),
    "audit": ("dpvger.audit:audit", "Tests the installed fitting code for privacy leaks."),
    "paper": ("dpvger.paper.__main__:main", "Runs the paper's experiment."),
}
"""Each one's function, or tuple of functions for a group, and its line in `dpvger --help`."""


class _LazyGroup(TyperGroup):
    """Holds only names and summaries, and swaps in the real command once one is chosen."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[str, click.Command, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        assert name is not None
        home, summary = COMMANDS[name]
        found = resolve_name(home)
        functions = found if isinstance(found, tuple) else (found,)
        return name, console.command(*functions, about=summary), rest


def _allow(plugin: tuple[str, ...]) -> None:
    if plugin:
        from dpvger.base.plugins import allow_plugins

        try:
            allow_plugins(*plugin)
        except InputError as error:
            raise click.BadParameter(str(error), param_hint="--plugin") from None


def main() -> NoReturn:
    trust = "Allow this encoder or generator of another package, and trust its code. Repeat it."
    program = _LazyGroup(
        params=[click.Option(["--plugin"], multiple=True, metavar="NAME", help=trust)],
        callback=_allow,
        commands=[click.Command(name, short_help=summary) for name, (_, summary) in COMMANDS.items()],
        help="Federated continual learning from differentially private generators.",
        no_args_is_help=True,
        rich_markup_mode=None,
    )
    click.version_option(__version__, message="dpvger %(version)s")(program)
    console.start(program)
