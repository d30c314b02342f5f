import sys
from pathlib import Path
from types import SimpleNamespace

import serve_app.cluster
from serve_app.cli.pull import pull


def test_the_name_that_nodes_report_holds_no_credentials(monkeypatch):
    url, sent = "https://me:SECRET@models.test/m.gguf?sig=SECRET", {}
    prepared = SimpleNamespace(weights=Path("m.gguf"), release=lambda: None)
    fetching = SimpleNamespace(fetch=lambda config, refresh: prepared)
    spread = SimpleNamespace(prepare_on_nodes=lambda models, **_: sent.update(models))
    deploy = SimpleNamespace(connect=lambda address: None)
    monkeypatch.setitem(sys.modules, "serve_app.cli.fetch", fetching)
    monkeypatch.setitem(sys.modules, "serve_app.cluster.spread", spread)
    monkeypatch.setattr(serve_app.cluster, "deploy", deploy, raising=False)
    pull(url, stage=True)
    assert {name: model.source for name, model in sent.items()} == {
        "https://models.test/m.gguf": url
    }
