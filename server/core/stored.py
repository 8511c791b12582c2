"""Reads a run's releases and changes nothing, so a server may be running in its folder."""

from pathlib import Path

from dpvger.base.files import MODEL_FILE
from dpvger.errors import InputError
from dpvger.learning.replay import Replay
from dpvger.models.model import load_model
from dpvger.release import Header, load_release, study_for
from server.core.withdrawn import Withdrawn


def replay_of(run: Path) -> Replay:
    """The releases in a simulation's or a server's folder, but for those that are withdrawn.

    They hold the agreed terms alone. How the server's study spells things is in its model.
    """
    folder = run / "releases"
    withdrawn, paths, headers = Withdrawn.load(folder) if folder.is_dir() else Withdrawn(), [], []
    for path in sorted(folder.glob("*.safetensors")):
        if (header := load_release(path).header).labels and not _is_withdrawn(header, withdrawn):
            paths.append(path)
            headers.append(header)
    if not paths:
        raise InputError(
            f"{run}: holds no release. Give the folder of a simulation or a server that has run."
        )
    replay = Replay(study_for(headers, load_model(run).study if (run / MODEL_FILE).exists() else None))
    for path in paths:
        replay.check(release := load_release(path), str(path))
        replay.add(release)
    return replay


def _is_withdrawn(header: Header, withdrawn: Withdrawn) -> bool:
    members = header.sum.members if header.sum else {}
    return withdrawn.covers(header.site, header.round) or any(
        withdrawn.covers(site, own.last) for site, own in members.items()
    )
