from contextlib import ExitStack

import pytest

from serve_app.api.access import keys, usage
from serve_app.api.protocols.openai.responses import background
from serve_app.api.request import leased
from serve_app.batch import stored as stored_batches
from tests.support.cluster_states import showing, varied
from tests.support.local_api import FakeBackend, model

KEYS = """\
keys:
  - {name: ann, key: ann}
  - {name: bob, key: bob, tokens_per_day: 50, requests_per_minute: 60}
  - {name: boss, key: boss, admin: true}
"""


@pytest.fixture(autouse=True)
def quick_loops(monkeypatch):
    monkeypatch.setattr(keys, "RELOAD_S", 0)
    monkeypatch.setattr(keys, "PATIENCE_S", 10)
    monkeypatch.setattr(usage, "SYNC_S", 0.02)
    monkeypatch.setattr(background, "EVENTS_S", 0.01)
    monkeypatch.setattr(stored_batches, "SAVE_S", 0.02)
    for name in ("POLL_S", "RENEW_S", "PAUSE_S"):
        monkeypatch.setattr(leased, name, 0.1)


@pytest.fixture
def key_file(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    return path


@pytest.fixture
def start(key_file):
    """Starts one more ingress replica, with `ann` as its client. Each has a `stop`."""
    with ExitStack() as stack:

        def start(**settings):
            usual = {"model": "m", "key": "ann", "api_keys_file": str(key_file)}
            backend, own = FakeBackend(model(), model("other")), stack.enter_context(ExitStack())
            api = own.enter_context(showing(backend, varied(), **usual | settings))
            api.stop = own.close
            return api

        yield start


@pytest.fixture
def api(start, stored):
    return start(**stored)
