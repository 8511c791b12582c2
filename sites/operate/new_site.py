"""Writes a new site's folder, or a new key into it."""

from pathlib import Path
from typing import Any

from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.plugins import allowed_plugins
from dpvger.base.scaffolding import check_owner, new_folder, write_yaml
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError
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


def rotate_key(config: SiteConfig) -> Path:
    """Returns the path of the new public key. The ledger and its hashes do not depend on this key."""
    private = config.file(config.settings.key)
    check_owner(private.parent)
    if private.exists() and not read_limited(private, credentials.MAX_BYTES).startswith(
        b"-----BEGIN OPENSSH"
    ):
        raise InputError(
            f"{private}: is no site's key, and is not replaced. Check the key `key`, or delete it."
        )
    credentials.write_site_key(private, public := private.with_name(PUBLIC_KEY))
    return public
