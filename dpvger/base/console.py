"""What all commands share: exit statuses, progress, tables, and users' text kept as text."""

import io
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Annotated, Any, NoReturn

import click
import typer
import typer.core
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dpvger.base import machine, stopping
from dpvger.errors import Failure, InputError

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

SECONDS_BETWEEN_LOG_LINES = 10
_on_progress = ContextVar[Callable[[str], None] | None]("on_progress", default=None)


def run(*functions: Callable[..., Any], about: str | None = None) -> NoReturn:
    """Runs one function as the program, or several as its subcommands."""
    start(command(*functions, about=about))


def command(*functions: Callable[..., Any], about: str | None = None) -> click.Command:
    """One function as a command, or several as a group that `about` describes."""
    app = typer.Typer(help=about, add_completion=False, rich_markup_mode=None)
    for function in functions:
        app.command()(_reporting(function))
    return typer.main.get_command(app)


def start(program: click.Command) -> NoReturn:
    """Exits with 0 on success, 2 on bad input and 1 otherwise."""
    machine.refuse_other_platforms()
    machine.keep_threads_from_fighting()
    machine.collect_garbage_seldom()
    machine.forbid_core_dumps()
    _restart_in_utf8()
    typer.core.HAS_RICH = False  # Else even plain help has its brackets escaped for Rich.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name must not crash a Latin-1 terminal.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    stopping.listen()
    try:
        program()
    except ModuleNotFoundError as error:
        say(f"Error: this needs {error.name}, which is not installed. Install all of dpvger: pip install .")
        sys.exit(1)
    sys.exit(0)


def _restart_in_utf8() -> None:
    """Under the C locale, Python may refuse other letters in arguments, file names and output.

    Only its start can change that. A program that runs a command within itself is left alone.
    """
    own_arguments = sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] == sys.argv[1:]
    if sys.getfilesystemencoding() == "ascii" and own_arguments:
        line = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, line, {**os.environ, "PYTHONUTF8": "1"})


def _reporting(command: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(command)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except BaseException as error:
            if stopping.requested() and not isinstance(error, typer.Exit | SystemExit):
                _leave(1, "Stopped. What was finished is kept.")
            if isinstance(error, InputError):
                _leave(2, f"Error: {error}")
            if isinstance(error, OSError | Failure):
                _leave(1, f"Error: {error}")
            if isinstance(error, UnicodeEncodeError) and sys.getfilesystemencoding() != "utf-8":
                _leave(
                    2, "Error: a name has letters that this locale lacks. Set PYTHONUTF8=1, and try again."
                )
            raise

    return wrapper


def _leave(status: int, message: str) -> NoReturn:
    say(message)
    raise typer.Exit(status)


def plain(text: str) -> str:
    """Spells out control characters, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """Progress and warnings, on standard error."""
    err.print(plain(message))


def show(message: str) -> None:
    """Results, on standard output."""
    out.print(plain(message))


@contextmanager
def working(message: str) -> Iterator[None]:
    """A spinner on a terminal; in a log, one line, and another now and then if there is `progress`."""
    status, said = err.status(Text(plain(message))), time.monotonic()

    def update(detail: str) -> None:
        nonlocal said
        status.update(Text(plain(f"{message}: {detail}")))
        if not err.is_terminal and time.monotonic() >= said + SECONDS_BETWEEN_LOG_LINES:
            said = time.monotonic()
            say(f"{message}: {detail}")

    if not err.is_terminal:
        say(message)
    token = _on_progress.set(update)
    try:
        with status if err.is_terminal else nullcontext():
            yield
    finally:
        _on_progress.reset(token)


def progress(detail: str) -> None:
    """Says how far the work has come. Silent outside `working`, as in a site or a user's program."""
    if update := _on_progress.get():
        update(detail)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(Text(plain(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    screen = out if out.is_terminal else Console(width=200)
    screen.print()
    screen.print(table, soft_wrap=False)


ThresholdOption = Annotated[
    str | None,
    typer.Option(
        metavar="[LABEL=]P", help="Predict this label, or the study's positive one, from this probability."
    ),
]
PrevalenceOption = Annotated[
    list[str] | None,
    typer.Option(metavar="LABEL=SHARE", help="How common a label is here. Repeat it for more labels."),
]
AtOption = Annotated[
    float | None, typer.Option(metavar="TIME", help="Give an event's risk by then.  [default: the horizon]")
]
ReasonsOption = Annotated[
    int,
    typer.Option(min=0, metavar="N", help="List up to N columns that pushed each row up, and N down."),
]
