"""The parts of the report that only a table has. Its imports are slow, so it is loaded on demand."""

from pathlib import Path
from weakref import WeakKeyDictionary

from dpvger.base.files import MODEL_FILE
from dpvger.explain.pools import SitePools
from dpvger.explain.whole import explanation
from dpvger.learning.model import Model, load_model
from dpvger.learning.replay import Replay
from dpvger.release import load_release
from server.core.library import Library
from server.core.results import Json
from server.core.scoring import Scorer
from server.core.withdrawn import shelved
from server.report.cohort import MOST_SITES, cohort_tables
from server.report.effects import contrasts
from server.report.likeness import likeness

# A replay only grows, so a server reads each release once.
_POOLED = WeakKeyDictionary[Replay, tuple[SitePools, set[Path]]]()


def explained(releases: Path, replay: Replay, model: Model) -> Json | None:
    """None unless `replay` has a cohort, and `model` is of the same releases."""
    if not replay.cohort_pool or model.releases != replay.releases:
        return None
    pools, read = _POOLED.setdefault(replay, (SitePools(replay.study), set()))
    for site, round, path in shelved(releases):
        if (site, round) in replay.releases and path.suffix == ".safetensors" and path not in read:
            pools.add(load_release(path))
            read.add(path)
    return explanation(model, replay.cohort_pool, pools)


def parts_of(library: Library, scorer: Scorer | None) -> Json:
    """For the templates."""
    file, parts = library.folder.parent / MODEL_FILE, {"likeness": likeness(library.replay, scorer)}
    if not (file.exists() and (found := explained(library.folder, library.replay, load_model(file)))):
        return parts
    return {
        **parts,
        "explained": found,
        "contrasts": contrasts(found, library.study.data.columns),
        "cohort_tables": list(cohort_tables(found, MOST_SITES)),
        "most_sites": MOST_SITES,
    }
