"""A site's children download an encoder's weights through its proxy."""

import hashlib
import json
import os
import shutil
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from dpvger import InputError, Study
from sites.service.worker import Worker, probe_request
from tests.support import toy
from tests.support.commands import ROOT, wait_until
from tests.support.hosts import tinyproxy
from tests.support.rig import free_address

COMMIT = "a" * 40
FILES = {path.name: path.read_bytes() for path in (ROOT / "tests/formats/2/vectors/resnet").iterdir()}


class Hub(BaseHTTPRequestHandler):
    """Holds one model. Like a firewall, it refuses what did not come through a proxy."""

    def do_HEAD(self):
        path = urlsplit(self.path).path
        listing = [{"type": "file", "path": name, "size": len(it), "oid": name} for name, it in FILES.items()]
        about = {"id": "ours/net", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        body = (
            FILES.get(path.rpartition("/")[2]) or json.dumps(listing if "/tree/" in path else about).encode()
        )
        self.send_response(200 if "Via" in self.headers else 403)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


def load_encoder(proxy):
    encoder = {"kind": "pretrained", "model": "ours/net", "side": 16}
    with closing(Worker("gaussian", proxy)) as worker:
        job = worker.start(probe_request(Study(name="x", data=toy.STUDY.data, encoder=encoder)))
        wait_until(lambda: job.result() is not None)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("tinyproxy"), reason="needs tinyproxy")
def test_weights_come_through_the_proxy_and_then_from_the_cache(hub, tmp_path):
    with pytest.raises(InputError, match="could not be downloaded"):
        load_encoder(None)
    with tinyproxy(tmp_path, address := free_address(), "BasicAuth ward secret"):
        load_encoder(f"http://ward:secret@{address}")
    (cached,) = tmp_path.glob("cache/hub/*/snapshots/*/model.safetensors")
    assert cached.read_bytes() == FILES["model.safetensors"]
    load_encoder(f"http://ward:secret@{address}")
