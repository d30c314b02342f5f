import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from serve_app.engine.install.export import export_engine
from serve_app.engine.install.find import find_engine
from serve_app.errors import EngineError
from tests.support.installs import isolate, pack, program, server_script, sha256

RELEASE = {"llama-b1/llama-server": server_script(), "llama-b1/libllama.so.0.1": "library"}
LINKS = [("llama-b1/libllama.so", "libllama.so.0.1")]
formats = pytest.mark.parametrize("name", ["llama.tar.gz", "llama.zip"])


@pytest.fixture
def use(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path / "home")

    def find(source, checksum="", **options):
        monkeypatch.setenv("DROVER_LLAMA_SERVER", str(source))
        monkeypatch.setenv("DROVER_LLAMA_SERVER_SHA256", checksum)
        return find_engine(**options)

    return find


@pytest.fixture
def site(tmp_path):
    file = pack(tmp_path / "llama.tar.gz", RELEASE)
    site = SimpleNamespace(requests=0, status=200, cut=None, sha256=sha256(file))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests += 1
            self.send_response(site.status)
            self.send_header("Content-Length", str(file.stat().st_size))
            self.end_headers()
            self.wfile.write(file.read_bytes()[: site.cut])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        site.url = f"http://127.0.0.1:{server.server_port}/download?token=secret"
        yield site
        server.shutdown()


@formats
def test_a_local_archive_is_an_engine_even_offline(use, tmp_path, monkeypatch, name):
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    binary = use(pack(tmp_path / name, RELEASE, LINKS))
    assert (binary.origin, binary.build) == ("archive", "1 (stub)")
    assert binary.path.stat().st_mode & 0o7777 == 0o755
    assert binary.env["LD_LIBRARY_PATH"].startswith(str(binary.path.parent))
    exported = export_engine(binary, tmp_path / "out")
    assert exported.with_name("libllama.so").read_text() == "library"


def test_a_replaced_archive_is_a_new_engine(use, tmp_path):
    use(pack(tmp_path / "llama.zip", RELEASE))
    newer = {"build/bin/llama-server": server_script("2 (newer)")}
    assert use(pack(tmp_path / "llama.zip", newer)).build == "2 (newer)"


def test_a_url_is_fetched_once(use, site, monkeypatch):
    first = use(site.url, f"sha256:{site.sha256.upper()}")
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    assert use(site.url, f"{site.sha256}  llama.tar.gz\n") == first
    assert site.requests == 1


def test_refusals_come_before_any_request(use, site, monkeypatch):
    with pytest.raises(EngineError, match="DROVER_LLAMA_SERVER_SHA256 must give"):
        use(site.url)
    with pytest.raises(EngineError, match="64 hexadecimal"):
        use(site.url, "abc")
    with pytest.raises(EngineError, match="not a valid URL"):
        use("http://[oops/llama.zip", site.sha256)
    with pytest.raises(EngineError, match="not installed"):
        use(site.url, site.sha256, install=False)
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    with pytest.raises(EngineError, match="/download is not installed"):
        use(site.url, site.sha256)
    assert site.requests == 0


@pytest.mark.parametrize(
    ("fault", "message"), [({"status": 404}, "404"), ({"cut": 50}, "closed early")]
)
def test_a_failed_download_is_explained_and_can_be_retried(use, site, fault, message):
    vars(site).update(fault)
    with pytest.raises(EngineError, match=message) as caught:
        use(site.url, site.sha256)
    assert "secret" not in caught.value.message
    vars(site).update(status=200, cut=None)
    assert use(site.url, site.sha256).origin == "archive"


def test_nothing_runs_whose_checksum_is_wrong(use, site, tmp_path, monkeypatch):
    monkeypatch.setenv("STUB_LOG", str(tmp_path / "ran"))
    for source in (site.url, tmp_path / "llama.tar.gz", program(tmp_path / "llama-server")):
        with pytest.raises(EngineError, match="has the SHA-256"):
            use(source, "0" * 64)
    assert not (tmp_path / "ran").exists()


@formats
@pytest.mark.parametrize(
    ("files", "links"),
    [
        ({"../../../../../escaped": "x"}, []),
        ({"TMP/escaped": "x"}, []),
        ({}, [("out", "TMP")]),
        ({}, [("out", "TMP"), ("out/escaped", "x")]),
        ({"out/escaped": "x"}, [("out", "TMP")]),
        ({}, [("here", "."), ("here/up", "..")]),
    ],
)
def test_nothing_is_unpacked_outside_the_engines_folder(use, tmp_path, name, files, links):
    files = {path.replace("TMP", str(tmp_path)): text for path, text in files.items()}
    links = [(path, target.replace("TMP", str(tmp_path))) for path, target in links]
    with pytest.raises(EngineError, match="cannot unpack"):
        use(pack(tmp_path / name, RELEASE | files, links))
    assert "escaped" not in {path.name for path in tmp_path.iterdir()}


def test_a_pipe_in_an_archive_is_refused(use, tmp_path):
    with tarfile.open(tmp_path / "llama.tar.gz", "w:gz") as tar:
        info = tarfile.TarInfo("pipe")
        info.type = tarfile.FIFOTYPE
        tar.addfile(info)
    with pytest.raises(EngineError, match="not a file, folder or link"):
        use(tmp_path / "llama.tar.gz")


@formats
def test_a_cut_off_archive_or_one_of_sources_is_explained(use, tmp_path, name):
    file = pack(tmp_path / name, {"README.md": "source code"})
    with pytest.raises(EngineError, match="holds no llama-server"):
        use(file)
    whole = pack(file, RELEASE).read_bytes()
    for size in (0, 30, len(whole) // 2):
        file.write_bytes(whole[:size])
        with pytest.raises(EngineError, match="cannot unpack"):
            use(file)
