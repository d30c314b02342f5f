import pytest

from tests.support.batch_endpoint import BatchEndpoint
from tests.support.batches import SETTINGS, Batches


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def endpoint():
    endpoint = BatchEndpoint()
    yield endpoint
    endpoint.close()


@pytest.fixture
def batch(tmp_path, endpoint):
    return Batches(tmp_path, endpoint.url)
