"""`dpvger site cohort`, `approve` and `revoke`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dpvger.base.console import show, show_table
from dpvger.errors import InputError

if TYPE_CHECKING:
    from sites.service.config import SiteConfig

SiteYaml = Annotated[Path, typer.Argument(metavar="SITE.yaml", help="The site's own file.")]


def config_of(path: Path) -> "SiteConfig":
    from sites.service.config import load_config

    return load_config(path)


def cohort(site: SiteYaml) -> None:
    """Lists the sites that this one shares the secure sum with, and writes its own key to sum.pub."""
    from sites.operate.cohort import PUBLIC_FILE, own_cohort

    config = config_of(site)
    _show(own_cohort(config), own_cohort(config))
    show(f"The other sites need {config.folder / PUBLIC_FILE}.")


def approve(
    site: SiteYaml,
    keys: Annotated[list[Path], typer.Argument(metavar="SUM.pub...", help="The other sites' keys.")],
    fingerprint: Annotated[str | None, typer.Option(help="The cohort's, as the others read it out.")] = None,
) -> None:
    """Approves other sites for the secure sum. Each must be a real party: the site relies on its noise.

    Without --fingerprint it shows the cohort as it would be, and approves nothing.
    """
    from sites.operate import cohort

    config = config_of(site)
    wanted = cohort.with_keys(config, keys)
    _show(wanted, cohort.own_cohort(config))
    if fingerprint is None:
        raise InputError(
            "Nothing is approved yet. Hear from each of these sites, not through the server's operator, that "
            "it sees this fingerprint too. Then give it as --fingerprint."
        )
    cohort.approve(config, wanted, fingerprint)
    show("Approved. A running client takes it up by itself.")


def revoke(site: SiteYaml, name: Annotated[str, typer.Argument(help="The other site.")]) -> None:
    """Takes a site that has left, or whose key was stolen, out of this site's cohort."""
    from sites.operate import cohort

    config = config_of(site)
    cohort.revoke(config, name)
    _show(cohort.own_cohort(config), cohort.own_cohort(config))


def _show(cohort: dict[str, str], before: dict[str, str]) -> None:
    from sites.operate.cohort import fingerprint

    rows = [
        (site, key, "new" if site not in before else "CHANGED" if key != before[site] else "")
        for site, key in sorted(cohort.items())
    ]
    show_table(["site", "key", ""], rows)
    show(f"\nThe cohort's fingerprint is {fingerprint(cohort)}")
