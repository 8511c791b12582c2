"""Writes a new site's folder."""

from pathlib import Path
from typing import Any

from dpvger.base.disk import write_atomically
from dpvger.base.plugins import allowed_plugins
from dpvger.base.scaffolding import new_folder, write_yaml
from dpvger.base.yaml_file import validated
from dpvger.federation import credentials, study_file
from sites.service.config import FILE, SiteConfig, SiteFile
from sites.service.inbox import INBOX

PUBLIC_KEY = "site.pub"
_PATHS = {"study": study_file.FILE, "folder": ".", "certificate": "server.crt", "key": "site.key"}


def create_site(folder: Path, study: Path, certificate: Path, choices: dict[str, Any]) -> Path:
    """`choices` holds the keys of site.yaml but for its paths. Returns the path of that file."""
    settings = {**choices, **_PATHS} | ({"plugins": allowed_plugins()} if allowed_plugins() else {})
    SiteConfig(
        folder / FILE, validated(SiteFile, settings, "The options"), study_file.load_study(study)
    ).check()
    credentials.trusting(certificate)
    new_folder(folder, (study, certificate))
    for key, source in (("study", study), ("certificate", certificate)):
        write_atomically(folder / _PATHS[key], source.read_bytes(), 0o644)
    credentials.write_site_key(folder / _PATHS["key"], folder / PUBLIC_KEY)
    (folder / INBOX).mkdir(0o700)
    write_yaml(folder / FILE, settings, "This site's own decisions. Restart its client after a change.")
    return folder / FILE
