import base64
import hashlib
import logging
import sys
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from serve_app.errors import ConfigError, ModelError
from tests.support.gguf_files import model_bytes, projector_bytes, shard_bytes
from tests.support.hub import LoopbackServer
from tests.support.store import contents, files_of, server_fixture

OLD, NEW = model_bytes(1), model_bytes(2)


class Web(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.files, self.password = {}, None

    def answer(self, request):
        given = request.headers.get("Authorization", "").removeprefix("Basic ")
        if self.password and base64.b64decode(given).decode() != self.password:
            return 403, {}, b""
        data = self.files.get(unquote(urlsplit(request.path).path)[1:])
        return (200, {"ETag": hashlib.md5(data).hexdigest()}, data) if data else (404, {}, b"")

    def gets(self):
        return [path for method, path in self.requests if method == "GET"]


class Gcs(Web):
    """The three calls of Cloud Storage's JSON API that a download makes."""

    def answer(self, request):
        url = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        name = unquote(url.path.partition("/b/bucket/o")[2].lstrip("/"))
        if not name:
            names = [n for n in self.files if n.startswith(query.get("prefix", ""))]
            return 200, {}, {"kind": "storage#objects", "items": list(map(self._about, names))}
        if name not in self.files:
            return 404, {}, b""
        return 200, {}, self.files[name] if query.get("alt") == "media" else self._about(name)

    def _about(self, name):
        size = str(len(self.files[name]))
        return {"kind": "storage#object", "name": name, "size": size, "generation": "1"}


web = server_fixture(Web)


def headers_of(model):
    return [(file.path.name, file.size, file.metadata, file.tensors) for file in model.content]


def test_s3(world, s3, monkeypatch):
    needed = shard_bytes("my models/m-Q4_K_M") | {"my models/mmproj-F16.gguf": projector_bytes()}
    s3.create_bucket(Bucket="bucket")
    for key, data in (needed | {"my models/m-Q8_0.gguf": OLD, "private.gguf": OLD}).items():
        s3.put_object(Bucket="bucket", Key=key, Body=data)
    folder, file = "s3://bucket/my models/", "s3://bucket/my models/m-Q8_0.gguf"

    previewed = world.preview(folder)
    assert not world.home.exists()
    model = world.get(folder)
    assert headers_of(previewed) == headers_of(model)
    assert [path.read_bytes() for path in files_of(model)] == list(needed.values())
    assert world.get(f"{folder}:q8_0").weights.read_bytes() == OLD
    first = world.get(file)
    assert first.mmproj == model.mmproj
    assert world.get(file, refresh=True).weights == first.weights
    s3.put_object(Bucket="bucket", Key="my models/m-Q8_0.gguf", Body=NEW, ACL="public-read")
    assert world.get(file).weights == first.weights
    for source in ("s3://bucket/none.gguf", "s3://no-bucket/m.gguf"):
        with pytest.raises(ModelError, match="does not exist"):
            world.get(source)

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert world.get(file, refresh=True, mmproj=False).weights.read_bytes() == NEW
    with pytest.raises(ModelError, match="refused; check AWS_ACCESS_KEY_ID"):
        world.get("s3://bucket/private.gguf")


def test_gs(world, monkeypatch):
    import fsspec.config

    # Anonymous, and without the gRPC client, so that gcsfs looks for no cloud around it.
    assert "gcsfs.extended_gcsfs" not in sys.modules
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    with Gcs() as gcs:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
        gcs.files = shard_bytes("models/m")
        previewed = world.preview("gs://bucket/models")
        model = world.get("gs://bucket/models")
        assert headers_of(previewed) == headers_of(model)
        assert [path.read_bytes() for path in files_of(model)] == list(gcs.files.values())
        with pytest.raises(ModelError, match="does not exist"):
            world.get("gs://bucket/none.gguf")


def test_a_signed_url_is_sent_untouched_kept_secret_and_fetched_once(world, web, caplog):
    caplog.set_level(logging.INFO)
    web.files, web.password = shard_bytes("my m"), "me:SECRET"
    path = "/my%20m-00001-of-00003.gguf?X-Amz-Signature=SECRET%2F%3D"
    url = web.url.replace("//", "//me:SECRET@") + path
    with pytest.raises(ModelError, match="refused") as caught:
        world.get(url.replace("me:", "you:"))
    web.requests.clear()
    model = world.get(url)
    assert {file.name: file.read_bytes() for file in files_of(model)} == web.files
    assert web.gets()[0] == path
    assert files_of(world.get(f"{url}2")) == files_of(model)
    assert len(web.gets()) == 3
    said = [caught.value, caught.value.__context__, world.notes, caplog.text, contents(world.home)]
    assert "SECRET" not in str(said)


def test_pull_fetches_only_a_changed_file(world, web, capfd):
    web.files["get"], url = OLD, f"{web.url}/get?id=7"
    first = world.get(url, progress=True)
    assert "100%" in capfd.readouterr().err
    assert world.get(url, refresh=True).weights == first.weights
    web.files["get"] = NEW
    assert world.get(url).weights == first.weights
    assert world.get(url, refresh=True).weights.read_bytes() == NEW
    web.stop()
    assert world.get(url).weights.read_bytes() == NEW
    assert first.weights.read_bytes() == OLD


def test_transient_failures_are_retried(world, web):
    web.files["m.gguf"], web.failures, web.cuts = OLD, [(503, {})] * 3, 2
    assert world.get(f"{web.url}/m.gguf").weights.read_bytes() == OLD


def test_each_failure_has_its_message_and_leaves_nothing(world, web):
    def fails(name, message):
        with pytest.raises(ModelError, match=message) as caught:
            world.get(f"{web.url}/{name}?sig=SECRET")
        assert "SECRET" not in str(caught.value)
        assert not contents(world.home)

    web.files = {"login.gguf": b"<html>Sign in", **shard_bytes("m")}
    del web.files["m-00002-of-00003.gguf"]
    fails("login.gguf", "login.gguf is a web page")
    fails("m-00001-of-00003.gguf", "m-00002-of-00003.gguf does not exist")
    web.failures = [(429, {})] * 8
    fails("m.gguf", "rate limit")
    web.stop()
    fails("m.gguf", "cannot get")


def test_without_the_extra_the_remedy_is_named(world, web, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[remote\]'"):
        world.get(f"{web.url}/m.gguf")
