"""All that `dpvger explain` says, as JSON values."""

from dpvger.encoders.choice import blocks_of
from dpvger.explain.characteristics import Json, by_label, by_site
from dpvger.explain.odds_ratios import odds_ratios
from dpvger.explain.pools import SitePools
from dpvger.generators.gaussian.cohort.pooling import CohortPool
from dpvger.learning.model import Model

FORMAT = 1
SELDOM = 0.005  # A column that is not surely missing more often than this is treated as complete.


def explanation(model: Model, pool: CohortPool, pools: SitePools) -> Json:
    """`pool` and `pools` hold the releases that the model was trained on."""
    names = list(model.study.data.columns)
    labels = by_label(names, pool, pools.counts)
    incomplete = [
        name
        for name in names
        if any(own["columns"][name].get("missing", {"low": 0})["low"] > SELDOM for own in labels.values())
    ]
    owners = [name for name, block in blocks_of(model.study).items() for _ in block.terms]
    pairs = dict.fromkeys((owners[a], owners[b]) for a, b in model.network.pairs)
    return {
        "format": FORMAT,
        "name": model.study.name,
        "private": model.private,
        "level": 0.95,
        **odds_ratios(model, pool.cohort(), pool.labels, incomplete),
        "interactions": list(map(list, pairs)),
        "incomplete": incomplete,
        "summed": pools.summed,
        "cohort": {"labels": labels, "sites": by_site(names, pool, pools.sites)},
    }
