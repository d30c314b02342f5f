import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import serve_app.cluster.launcher
from serve_app.cli.pull import pull
from serve_app.cluster.planning import fetch
from serve_app.config.file import from_apps, load
from serve_app.errors import EngineError


def test_the_name_that_nodes_report_holds_no_credentials(monkeypatch):
    url, sent = "https://me:SECRET@models.test/m.gguf?sig=SECRET", {}
    prepared = SimpleNamespace(weights=Path("m.gguf"), notes=(), release=lambda: None)
    prefetch = SimpleNamespace(prepare_on_nodes=lambda models, **_: sent.update(models))
    deploy = SimpleNamespace(connect=lambda address: None)
    monkeypatch.setattr("serve_app.cli.pull.fetch", lambda config, report, **_: prepared)
    monkeypatch.setitem(sys.modules, "serve_app.cluster.launcher.prefetch", prefetch)
    monkeypatch.setattr(serve_app.cluster.launcher, "deploy", deploy, raising=False)
    pull(url, stage=True)
    assert {name: model.source for name, model in sent.items()} == {
        "https://models.test/m.gguf": url
    }


def test_a_gpu_model_is_fetched_on_a_machine_without_a_gpu(
    monkeypatch, capsys, tmp_path, engine, chat_gguf
):
    def find_engine(gpu=False, **_):
        if gpu:
            raise EngineError("this node has no NVIDIA driver")
        return engine

    monkeypatch.setattr(fetch, "find_engine", find_engine)
    file = tmp_path / "gpu.yaml"
    file.write_text(
        "applications: [{name: m, route_prefix: null, import_path: 'serve_app:build_model', "
        f"args: {{source: '{chat_gguf}', gpus: 1}}}}]"
    )
    pull(str(file))
    printed = capsys.readouterr()
    assert printed.out.strip() == str(chat_gguf) and "no NVIDIA driver" in printed.err
    with pytest.raises(EngineError):
        fetch.fetch(load(file).models["m"], print)


@pytest.mark.parametrize(
    ("name", "start", "is_config"),
    [("c.json", "", True), ("c", "", True), ("blob", "GGUF", False), ("m.gguf", "", False)],
)
def test_a_file_that_is_no_gguf_is_a_config(monkeypatch, capsys, tmp_path, name, start, is_config):
    def fetched(config, report, **_):
        return SimpleNamespace(weights=config.source, notes=(), release=lambda: None)

    monkeypatch.setattr("serve_app.cli.pull.fetch", fetched)
    file, config = tmp_path / name, from_apps("c", "127.0.0.1", 8000, {"m": {"source": "a/b"}}, {})
    file.write_text(start + json.dumps(config.data))
    pull(str(file))
    assert capsys.readouterr().out.strip() == ("a/b" if is_config else str(file))
