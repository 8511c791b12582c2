"""Writes a new site's folder, hands it an earlier study's used ids, and writes its public keys."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.plugins import allowed_plugins
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError
from dpvger.federation import credentials, study_file
from dpvger.federation.setup import KEYS_SUFFIX, Invitation, SiteKeys, check_owner, new_folder, write_yaml
from dpvger.studies.encoder_settings import attach
from sites.core.ledger import Ledger
from sites.core.site import id_rule
from sites.operate.maintenance import open_ledger, resumptions, unreleased
from sites.operate.participants import joins, own_participants
from sites.service.config import FILE, RESUMED, SiteConfig, SiteFile
from sites.service.inbox import INBOX
from sites.service.watermarks import HEIR

PUBLIC_KEY = "site.pub"
_PATHS = {"study": study_file.FILE, "folder": ".", "certificate": "server.crt", "key": "site.key"}


def create_site(
    folder: Path, study: Path, certificate: Path, choices: dict[str, Any], earlier: SiteConfig | None = None
) -> Path:
    """`choices` holds the keys of site.yaml but for its paths. Returns the path of that file.

    It is written last, so a site cannot start before it has inherited the used ids of an `earlier` one.
    """
    settings = {**choices, **_PATHS} | ({"plugins": allowed_plugins()} if allowed_plugins() else {})
    config = SiteConfig(
        folder / FILE, validated(SiteFile, settings, "The options"), study_file.load_study(study)
    )
    config.check()
    credentials.trusting(certificate)
    if earlier:
        with open_ledger(earlier) as ledger:
            _check_heir(earlier, ledger, config)
            new_folder(folder, (study, certificate))
            _inherit(ledger, config)
    else:
        new_folder(folder, (study, certificate))
    for key, source in (("study", study), ("certificate", certificate)):
        write_atomically(folder / _PATHS[key], source.read_bytes(), 0o644)
    config.study.encoder.keep_attachment(folder)
    credentials.write_site_key(folder / _PATHS["key"], folder / PUBLIC_KEY)
    (folder / INBOX).mkdir(0o700)
    write_yaml(folder / FILE, settings, "This site's own decisions. Restart its client after a change.")
    return folder / FILE


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[str, Path, Path]]:
    """An invitation's address, and its study and certificate as files."""
    invitation = Invitation.load(path)
    attach(invitation.reference)
    with TemporaryDirectory() as folder:
        study, certificate = (Path(folder, _PATHS[key]) for key in ("study", "certificate"))
        study.write_bytes(invitation.study)
        certificate.write_bytes(invitation.certificate)
        try:
            yield invitation.server, study, certificate
        except InputError as error:
            raise InputError(str(error).replace(f"{folder}/", f"{path}: ")) from None


def _check_heir(earlier: SiteConfig, ledger: Ledger, heir: SiteConfig) -> None:
    if (ledger.fact("study")["data"]["unit"], ledger.fact("ids")) != (
        heir.study.data.unit,
        id_rule(heir.study),
    ):
        cause = "reads ids in another way. Keep data.patient, data.id and data.id_pattern as they were"
    elif ledger.fact("halted"):
        cause = "may lack used ids, as the site is halted. Restore its ledger, or resume it"
    elif ledger.fact("heir") not in (None, str(heir.folder.resolve())):
        cause = f"has been taken over by {ledger.fact('heir')}. Inherit from that site"
    elif unreleased(earlier, ledger):
        cause = "holds exports that wait for a release. Wait for it, or take them back"
    else:
        return
    raise InputError(f"--inherit {earlier.path}: {cause}.")


def _inherit(earlier: Ledger, heir: SiteConfig) -> None:
    """The earlier site takes no records from now on: else a patient could still reach both."""
    write_atomically(earlier.path.with_name(HEIR), str(heir.folder.resolve()).encode())
    earlier.set_fact("heir", str(heir.folder.resolve()))
    if lines := resumptions(earlier.path.parent):
        write_atomically(heir.folder / RESUMED, b"".join(lines))
    setup = heir.setup(heir.calendar.moment(time.time()).closed + 1)
    with Ledger(heir.folder, setup.facts() | {"key": earlier.fact("key")}, setup.keeps_shares) as ledger:
        ledger.inherit(earlier)


def write_keys(config: SiteConfig) -> Path:
    """The one file that the server's operator needs."""
    name, key = config.settings.name, credentials.load_private_key(config.file(config.settings.key))
    keys = SiteKeys(
        study=config.study.name,
        site=name,
        signing=credentials.in_openssh(key.public_key()).decode(),
        summing=own_participants(config)[name] if joins(config) else None,
    )
    return keys.save(config.folder / f"{name}{KEYS_SUFFIX}")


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
