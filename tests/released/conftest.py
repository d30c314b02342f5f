import sys

import pytest

from tests.released.machine import copy_v1, enter


@pytest.fixture
def v1(tmp_path, monkeypatch):
    """A copy of `v1/`, which is also the working folder."""
    if sys.platform != "linux":
        pytest.skip("these files were written on Linux")
    folder = tmp_path / "v1"
    copy_v1(folder)
    enter(folder, monkeypatch)
    return folder


@pytest.fixture
def fake_llama(v1, fake_env, monkeypatch):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", fake_env["DROVER_LLAMA_SERVER"])
