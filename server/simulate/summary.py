"""What a finished simulation prints."""

from pathlib import Path

from dpvger.base.console import show, show_table
from server import report
from server.core.results import Json
from server.report.figures import counted, decimal, estimate, exact, interval, percent, ranges, score, titled
from server.report.guarantee import Summed, against, summed

MOST_SITES = 20
MOST_FINDINGS = 3
NEAR_CHANCE = 0.56


def show_results(results: Json, out: Path) -> None:
    names = ("auc", "auprc", "calibration_slope") if results["final"].get("outcome") else ("accuracy", "auc")
    show_table(
        ["Round", "Labels so far", "Releases", *map(titled, names)],
        (
            [each["round"], len(each["seen"]), each["releases"], *(score(each, name) for name in names)]
            for each in results["rounds"]
        ),
    )
    # Where the list is cut, the sites that spend most stay on it.
    sites = sorted(results["sites"].items(), key=lambda pair: -pair[1]["epsilon"])
    show_table(
        ["Site", "Epsilon", "Delta", "Per", "Released in rounds", "Records deleted"],
        (_site_row(name, site) for name, site in sites[:MOST_SITES]),
    )
    if rest := sites[MOST_SITES:]:
        show(f"The report lists {counted(len(rest), 'more site')}, none with a larger epsilon.")
    if sums := summed(results):
        _show_sums(sums, results)
    final = results["final"]
    show("")
    if final.get("outcome"):
        _show_outcome(final)
    forgotten = f", forgetting {percent(final['forgetting'])}" if final.get("stopped", True) else ""
    show(
        f"Final accuracy {percent(final['accuracy'])}, calibration error {decimal(final['ece'])}{forgotten}."
    )
    if final["auc"] is not None and final["auc"] < NEAR_CHANCE:
        table = results["study"]["encoder"]["kind"] == "table"
        hint = " If a number matters at both of its ends, give its column `bins`." if table else ""
        show(
            f"Warning: the model is hardly better than chance. `dpvger compare` shows what is possible.{hint}"
        )
    _show_findings(results)
    if results["private"]:
        show("The releases and the model are private; the scores and counts above are not.")
        if sums and sums.sites:
            show(f"In the secure sum that holds {against(sums.colluders)}. The report has its terms.")
        if any(site["public_data"] for _, site in sites):
            show("The records that data.public_share treats as published have no protection.")
    else:
        show("NOT PRIVATE: --reproducible seeded the noise, so no epsilon above holds.")
    show(f"The results, model and releases are in {out}")
    show(f"Open the report: {out / report.FILE}")


def _show_sums(sums: Summed, results: Json) -> None:
    show(
        f"\nSecure sum: {counted(len(sums.sites), 'site')} of {len(results['sites']):,} sent "
        f"{counted(sums.shares, 'masked share')}, in {counted(sums.sums, 'sum')} with the noise of "
        f"{sums.noise:.1f} plain releases. A sum counts as one release above."
    )
    if sums.sums and sums.noise >= sums.shares:
        show(
            "Warning: every site added all of the noise itself. A sum saves noise only if it has at least "
            f"{sums.colluders + 2} sites with the same budget."
        )
    for each in sums.unopened:
        cause = f"waits for {', '.join(each['missing'])}" if each["missing"] else "is spoiled"
        show(f"Warning: a sum of round {each['round']} {cause}, so the model lacks it.")


def _show_outcome(final: Json) -> None:
    def listed(*names: str) -> str:
        return "".join(f"\n  {titled(it)} {score(final, it)} {interval(final, it)}".rstrip() for it in names)

    show(
        f"The outcome {final['outcome']} is in {percent(final['prevalence'])} of the test records. "
        f"With 95% intervals:{listed('auc', 'auprc', 'calibration_slope', 'calibration_intercept')}"
    )
    show(f"At a `threshold` of {final['threshold'] or 0.5:g}:{listed('sensitivity', 'specificity', 'ppv')}")


def _show_findings(results: Json) -> None:
    if scores := results.get("private_scores"):
        names = (("AUC", scores["auc"], ".3f"), ("accuracy", scores["accuracy"], ".1%"))
        if parts := [f"{name} {estimate(own, form)}" for name, own, form in names if own["conclusive"]]:
            show(f"Private scores at the sites, over all rounds: {', '.join(parts)}.")
        if scores["note"]:
            show(scores["note"])
    found = [each["text"] for key in ("drift", "implausible") for each in results.get(key, ())]
    for text in found[:MOST_FINDINGS]:
        show(f"Note: {text}")
    if rest := found[MOST_FINDINGS:]:
        show(f"The report and results.json have {counted(len(rest), 'more such note')}.")


def _site_row(name: str, site: Json) -> list[str]:
    budget = [exact(site["epsilon"]), exact(site["delta"]), site["unit"]]
    return [name, *budget, ranges(site["releases"]), f"{site['deleted']:,} of {site['arrived']:,}"]
