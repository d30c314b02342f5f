"""An empty, loopback-only world for the store's tests."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from serve_app.config.model import ModelConfig
from serve_app.store.prepare import prepare
from serve_app.store.preview import preview
from tests.support.hub import Hub

ROOT = Path(__file__).parents[2]


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def files_of(model):
    paths = [*(file.path for file in model.content), model.draft]
    return tuple(filter(None, paths))


def state_of(folder):
    """Differs after any write under the folder."""
    return {p: (p.lstat().st_mtime_ns, p.lstat().st_size) for p in [folder, *folder.rglob("*")]}


class Pins(dict):
    def claim(self, key, commit):
        return self.setdefault(key, commit)


class World:
    """A node with empty caches. `get` is `prepare` with the config's keys as arguments."""

    def __init__(self, folder):
        self.cache, self.home = folder / "hf", folder / "home"
        self.previews = folder / "previews"
        self.notes, self.quantized, self.models, self.children = [], [], [], []

    def get(self, source, *, pins=None, refresh=False, progress=False, quantize=None, **keys):
        model = prepare(
            ModelConfig(source=str(source), **keys),
            quantize=quantize or self._quantize,
            pins=pins,
            refresh=refresh,
            progress=progress,
            report=self.notes.append,
        )
        self.models.append(model)
        return model

    def preview(self, source, **keys):
        config = ModelConfig(source=str(source), **keys)
        self.models.append(preview(config, self.previews, self.notes.append))
        return self.models[-1]

    def said(self, text):
        return any(text in note for note in self.notes)

    def spawn(self, source, before="", **keys):
        """Another process that prepares a model, prints notes and path, and holds it."""
        code = (
            "import sys\n"
            "from serve_app.config.model import ModelConfig\n"
            "from serve_app.store.prepare import prepare\n"
            f"{before}\n"
            f"config = ModelConfig(source={str(source)!r}, **{keys!r})\n"
            "model = prepare(config, quantize=None, report=lambda note: print('#', note))\n"
            "print(model.weights)\n"
            "sys.stdin.read()\n"
            "print(*sys.modules)\n"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.children.append(subprocess.Popen([sys.executable, "-uc", code], cwd=ROOT, **pipes))
        return self.children[-1]

    def _quantize(self, source, target, kind):
        self.quantized.append(kind)
        shutil.copy(source, target)


def path_from(child):
    return Path(next(line for line in child.stdout if not line.startswith("#")).strip())


def server_fixture(kind):
    """A fixture that runs a LoopbackServer of this kind."""

    @pytest.fixture
    def running():
        with kind() as server:
            yield server

    return running


hub = server_fixture(Hub)


@pytest.fixture
def world(tmp_path, hub, monkeypatch):
    from huggingface_hub import constants

    from serve_app.store import hub_client, remote_client

    node = World(tmp_path)
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "HF_TOKEN")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    own = {"DROVER_HOME": node.home, "HF_HOME": tmp_path, "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in {**hub.env(node.cache), **own}.items():
        monkeypatch.setenv(name, str(value))
    # The library read these from the environment when it was imported.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    for client in (hub_client, remote_client):
        monkeypatch.setattr(client, "RETRY_PAUSES_S", (0, 0, 0))
    strays = _keep_to_loopback(monkeypatch)
    yield node
    for child in node.children:
        with child:
            child.kill()
    for model in node.models:
        model.release()
    assert not strays


def _keep_to_loopback(monkeypatch):
    strays, connect, look_up = [], socket.socket.connect, socket.getaddrinfo

    def check(host):
        if host not in ("127.0.0.1", "::1", "localhost", None):
            strays.append(host)
            raise OSError(f"a test tried to reach {host}")

    def checked_connect(self, address):
        check(address[0] if isinstance(address, tuple) else None)
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", checked_connect)
    monkeypatch.setattr(socket, "getaddrinfo", lambda h, *a, **k: check(h) or look_up(h, *a, **k))
    return strays
