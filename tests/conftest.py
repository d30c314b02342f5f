import pytest

from tests.support import assets


@pytest.fixture(scope="session")
def engine():
    return assets.binary()


@pytest.fixture(scope="session", params=assets.BUILDS)
def each_engine(request):
    return assets.binary(request.param)


@pytest.fixture(scope="session")
def chat_gguf():
    return assets.gguf(assets.CHAT)


@pytest.fixture(scope="session")
def embed_gguf():
    return assets.gguf(assets.EMBED)


@pytest.fixture(scope="session")
def rerank_gguf():
    return assets.gguf(assets.RERANK)
