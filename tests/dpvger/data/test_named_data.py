import gzip
import hashlib
import io
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler

import pytest

from dpvger import InputError
from dpvger.data import named
from dpvger.data.named import ADULT_HEADER, DATA_SETS, DataSet, File
from dpvger.data.reading import read_records
from dpvger.studies.schema import Schema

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
    bodies["/adult.test"] = b"|1x3 Cross validator\n25, ?, <=50K.\n\n"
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


def prepared(name, address, content):
    return DataSet(
        (replace(DATA_SETS[name].files[0], url=address, sha256=hashlib.sha256(content).hexdigest()),)
    )


def test_the_census_file_is_downloaded_and_tidied(folder, server):
    content = f"{ADULT_HEADER}\n25,?,<=50K\n".encode()
    assert named.fetch(prepared("adult_test", server[0] + "/", content)).read_bytes() == content
    assert list(folder.iterdir()) == [folder / "adult_test.csv"]


SEPSIS = b"patient,hospital,HR,Temp,sepsis\np1,A,5,,1\np3,B,80,36.5,0\n"


def write_stays(root):
    later = [f"{hour}|{'NaN' if hour < 6 else 39}|{hour}|{int(hour > 6)}" for hour in range(8)]
    stays = {"A/p2": ["70|37|1|1"], "A/p1": later, "B/p3": ["80|37|1|0", "NaN|36.50|2|0"]}
    for name, hours in stays.items():
        (file := root / f"training_set{name}.psv").parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(["HR|Temp|ICULOS|SepsisLabel", *hours, ""]))


def test_sepsis_is_downloaded_from_folders_and_a_second_try_resumes(folder, tmp_path, monkeypatch):
    write_stays(tmp_path / "served")
    monkeypatch.setattr(named, "RETRIES", 0)
    requests, failing = [], ["/training_setB/p3.psv"]

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503) if self.path in failing else super().do_GET()

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        wanted = prepared("sepsis", f"http://127.0.0.1:{http.server_port}/", SEPSIS)
        with pytest.raises(InputError, match=rf"training_setA/ and training_setB/ from .* into {folder}"):
            named.fetch(wanted)
        failing.clear()
        assert named.fetch(wanted).read_bytes() == SEPSIS
        http.shutdown()
    assert (requests.count("/training_setA/p1.psv"), list(folder.iterdir())) == (1, [folder / "sepsis.csv"])


def test_folders_that_were_got_by_hand_are_used_and_kept_and_read_as_tables_too(folder):
    write_stays(folder)
    assert named.fetch(prepared("sepsis", "", SEPSIS)).read_bytes() == SEPSIS
    keys = {"label": "SepsisLabel", "labels": [0, 1], "columns": {"HR": {"min": 0, "max": 300}}}
    records = read_records(folder / "training_setA", Schema(**keys)).records
    assert records.values[:, 0].tolist() == [*range(8), 70]


def test_the_publishers_md5_will_do_too(folder):
    folder.mkdir()
    (folder / "set.csv").write_bytes(CONTENT)
    assert named.fetch(data_set("", sha256="0", md5=hashlib.md5(CONTENT).hexdigest())) == folder / "set.csv"
    with pytest.raises(InputError, match="checksum"):
        named.fetch(data_set("", sha256="0", md5=hashlib.md5(b"").hexdigest()))
