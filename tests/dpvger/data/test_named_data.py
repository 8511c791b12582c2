import gzip
import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dpvger import InputError
from dpvger.data import named
from dpvger.data.catalogue import DataSet, File

CONTENT = b"a,b\n1,2\n"


def data_set(url, **more):
    return DataSet((File("set.csv", url, **{"sha256": hashlib.sha256(CONTENT).hexdigest(), **more}),))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DPVGER_DATA_DIR", str(tmp_path / "own"))
    monkeypatch.setattr(named, "_cache", lambda: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "own"


@pytest.fixture
def server():
    """Serves the file, a zip of it and wrong files; it hangs up on any other request."""
    packed, requests = io.BytesIO(), []
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("../inner/set.csv", CONTENT)
    bodies = {"/set.csv": CONTENT, "/set.zip": packed.getvalue(), "/wrong.csv": b"a,b\n"}
    unknown_method = packed.getvalue().replace(b"\x14\0\0\0\0\0", b"\x14\0\0\0\x63\0")
    bodies |= {"/page.zip": b"<html>Sign in</html>", "/damaged.zip": unknown_method}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path in bodies:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(bodies[self.path])

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", requests
        http.shutdown()


@pytest.mark.parametrize("name", ["/set.csv", "/set.zip"])
def test_a_download_is_verified_and_kept(folder, server, name):
    address, requests = server
    for _ in range(2):
        assert named.fetch(data_set(address + name)).read_bytes() == CONTENT
    assert requests == [name]
    assert list(folder.iterdir()) == [folder / "set.csv"]


def test_without_the_variable_it_goes_to_the_cache(folder, server, monkeypatch):
    monkeypatch.delenv("DPVGER_DATA_DIR")
    assert named.fetch(data_set(server[0] + "/set.csv")) == folder.parent / "cache/set.csv"


def test_a_wrong_download_is_discarded(folder, server):
    with pytest.raises(InputError, match="checksum"):
        named.fetch(data_set(server[0] + "/wrong.csv"))
    assert not list(folder.iterdir())


@pytest.mark.parametrize("name", ["/gone.csv", "/wrong.csv", "/page.zip", "/damaged.zip"])
def test_any_failed_download_says_where_to_get_the_file_and_where_to_put_it(folder, server, name):
    url, page = server[0] + name, server[0] + "/about"
    with pytest.raises(InputError) as error:
        named.fetch(data_set(url, page=page))
    assert all(part in str(error.value) for part in (url, page, str(folder / "set.csv"), "DPVGER_DATA_DIR"))
    assert (server[1], list(folder.iterdir())) == ([name], [])


def test_a_local_copy_may_be_gzipped_and_is_verified_but_never_deleted(folder):
    folder.mkdir()
    copy = folder / "set.csv.gz"
    copy.write_bytes(gzip.compress(CONTENT))
    assert named.fetch(data_set("")) == copy
    copy.write_bytes(gzip.compress(b'"b","a"\r\n"\xf3",1\r\n'))
    with pytest.raises(InputError, match=r"set\.csv\.gz: does not match"):
        named.fetch(data_set(""))
    assert named.fetch(data_set("", columns=("a",), sha256=hashlib.sha256(b"1\n").hexdigest())) == copy
