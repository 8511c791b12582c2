import subprocess
import sys

from dpvger.base import console
from tests.support.commands import ROOT

SWALLOWS_A_STOP = """
import signal
from dpvger.base import console, stopping

def main():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        print("swallowed")
    with stopping.shielded():
        signal.raise_signal(signal.SIGTERM)
        print("cleaned up")
    stopping.check()
    print("went on")

signal.signal(signal.SIGINT, signal.SIG_IGN)
console.run(main)
"""


def test_a_stop_takes_effect_even_if_inherited_as_ignored_or_swallowed():
    run = subprocess.run([sys.executable, "-c", SWALLOWS_A_STOP], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (1, "swallowed\ncleaned up\n")
    assert run.stderr.startswith("Stopped")


def test_names_stay_text_on_a_terminal(capsys):
    console.show_table(["[b]"], [["[red]a[/blue] :smile: \x1b[2J"]])
    assert "[red]a[/blue] :smile: \\x1b[2J" in capsys.readouterr().out
