"""`dpvger federation [SCENARIO]`, also run as `python -m server.simulate.federation`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.errors import Failure

ATTEMPTS = 6


def main(
    scenario: Annotated[str, typer.Argument(help="A scenario of public images.")] = "three_hospitals",
    out: Annotated[Path, typer.Option(metavar="DIR", help="The server's folder.")] = Path("runs/federation"),
    period: Annotated[
        int | None, typer.Option(min=1, metavar="SECONDS", help="Of a round.  [default: 10, or more if slow]")
    ] = None,
) -> None:
    """Plays a scenario on this machine with a real server and real sites, over TLS and by the real clock.

    If the machine is too slow for the period, the study starts again with twice the period. That spends
    the budget again, so use public data only.
    """
    from server.scenarios.scenario import find_scenario, load_scenario
    from server.scenarios.sources import load_stream
    from server.simulate.demo_federation import DemoFederation, TooSlow

    path = find_scenario(scenario)
    settings = load_scenario(path)
    with console.working("Reading the data"):
        federation = DemoFederation(settings, load_stream(settings, path), out)
        period = period or federation.suitable_period()
    for _ in range(ATTEMPTS):
        try:
            results = federation.play(period)
            break
        except TooSlow as error:
            period *= 2
            console.say(f"This machine is too busy: {error}. Starting again with longer rounds.")
    else:
        raise Failure(f"no period was long enough. See the logs in {out / 'logs'}.")
    rounds = [(each["round"], each["releases"], f"{each['accuracy'] or 0:.1%}") for each in results["rounds"]]
    console.show_table(["round", "releases", "accuracy on the labels seen"], rounds)
    sites = [(name, len(s["releases"]), s["epsilon"], s["delta"]) for name, s in results["sites"].items()]
    console.show_table(["site", "releases", "epsilon", "delta"], sites)
    console.show(f"\nWrote {out / 'results.json'} and {out / 'report.html'}. Every process has ended.")


if __name__ == "__main__":
    console.run(main)
