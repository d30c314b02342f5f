import pytest

from serve_app.engine.build import config_ini
from serve_app.engine.build.binary import read_version
from tests.released.machine import drover
from tests.support.installs import managed_engine

TEXT = """\
ctx-size = 77 ; a comment
nonsense = 1
[some-model]
threads = 3
[*]
LLAMA_ARG_BATCH = 64
api-key = s3cret
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(config_ini, "SYSTEM_FILE", tmp_path / "system.ini")
    (tmp_path / "llama.cpp").mkdir()
    return tmp_path / "llama.cpp/config.ini"


def test_the_settings_that_apply_are_listed_and_no_secret_is_shown(file, tmp_path, monkeypatch):
    file.write_text(TEXT)
    config_ini.SYSTEM_FILE.write_text("[default]\nc = 5\n")
    binary = managed_engine("debian")
    assert config_ini.settings(binary, {"XDG_CONFIG_HOME": str(tmp_path)}) == [
        (config_ini.SYSTEM_FILE, "c", "5"),
        (file, "ctx-size", "77"),
        (file, "LLAMA_ARG_BATCH", "64"),
        (file, "api-key", "s3cret"),
    ]
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(binary.path))
    shown = drover("doctor")
    assert f"ctx-size = 77 ({file})" in shown and "api-key" in shown and "s3cret" not in shown


def test_a_users_damaged_file_does_not_reach_the_probes(file):
    file.write_text("ctx-size = many\n")
    binary = managed_engine("debian")
    assert read_version(binary.path) == binary.build
