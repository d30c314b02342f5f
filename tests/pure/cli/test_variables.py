"""Drover's own variables, as an env file delivers them."""

from pathlib import Path

import pytest

from serve_app.api.access.keys import Keyring
from serve_app.config.bundle import BundleError, active_bundle
from serve_app.config.home import drover_home, offline
from serve_app.config.ingress import IngressConfig
from serve_app.engine.install.find import find_engine
from serve_app.errors import ConfigError, EngineError
from serve_app.jobs.endpoint import find_key, locate
from serve_app.store.hub_cache import cache_root


@pytest.mark.parametrize("form", ['"{}"', "'{}'\r", "{}\r"])
def test_quotes_and_line_ends_are_not_part_of_a_value(monkeypatch, form):
    values = {
        "HOME": "/no/home",
        "OFFLINE": "1",
        "URL": "http://127.0.0.1:9",
        "API_KEY": "k",
        "BUNDLE": "/no/bundle",
        "LLAMA_SERVER": "/no/engine",
        "LLAMA_SERVER_SHA256": "0" * 64,
    }
    for name, value in values.items():
        monkeypatch.setenv(f"DROVER_{name}", form.format(value))
    assert (drover_home(), offline()) == (Path("/no/home"), True)
    assert (locate(), find_key()) == ("http://127.0.0.1:9", "k")
    with pytest.raises(BundleError, match=r"(^| )/no/bundle[/ ,:]"):
        active_bundle()
    with pytest.raises(EngineError, match="names /no/engine, where"):
        find_engine()


@pytest.mark.parametrize("value", ['"a,b"\r', '"a", "b"'])
def test_quotes_are_not_part_of_a_key(monkeypatch, value):
    monkeypatch.setenv("DROVER_API_KEYS", value)
    keys = Keyring(IngressConfig())
    assert [keys.identify([key]).name for key in (b"a", b"b")] == ["env-1", "env-2"]
    assert find_key() == "a"


def test_the_home_of_an_unknown_user_is_no_traceback(monkeypatch):
    for name in ("DROVER_HOME", "DROVER_LLAMA_SERVER", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, "~no_such_user/x")
    assert cache_root() == Path.cwd() / "~no_such_user/x"
    with pytest.raises(ConfigError, match="set DROVER_HOME to a full path"):
        drover_home()
    with pytest.raises(EngineError, match="~no_such_user/x, where"):
        find_engine()
    with pytest.raises(ConfigError, match=r"cannot read .*~no_such_user/x: No such file"):
        Keyring(IngressConfig(api_keys_file="~no_such_user/x"))
