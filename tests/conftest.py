import gc
import os

import pytest

from serve_app.cluster.launcher.local_node import QUIET
from tests.support import assets, fake_engine

# Ray reads these when it is imported, which a test module may do.
os.environ.update(QUIET)
# Threads that spin while they wait would cost the tests beside them far more than they gain.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["DROVER_LLAMA_RELEASES"] = "off"  # No test may reach for GitHub.
# The developer's own cluster and keys are none of the tests' business.
for name in ("RAY_ADDRESS", "DROVER_API_KEYS", "DROVER_API_KEY", "DROVER_URL", "DROVER_BUNDLE"):
    os.environ.pop(name, None)
os.environ.pop("DROVER_DATABASE_URL", None)


def pytest_collection_finish():
    # Scanning all that the tests import pauses their event loops for longer than a short stall.
    gc.freeze()


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Nor are the developer's remembered models, or a server that runs beside the tests."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    monkeypatch.setattr("serve_app.cli.server_record.usual_temp_folder", lambda: folder)
    monkeypatch.setattr("serve_app.cli.running._has_ray", lambda: False)
    return folder / "drover"


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    from tests.support.postgres import Postgres

    server = Postgres(tmp_path_factory.mktemp("postgres"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def stored(request, tmp_path, monkeypatch):
    """An ingress's settings for empty state, in each of the two databases."""
    if request.param == "postgresql":
        monkeypatch.setenv(
            "DROVER_DATABASE_URL", request.getfixturevalue("postgres").new_database()
        )
    return {"state_dir": str(tmp_path / "state")}


@pytest.fixture(scope="session")
def engine():
    return assets.binary()


@pytest.fixture(scope="session", params=assets.BUILDS)
def each_engine(request):
    return assets.binary(request.param)


@pytest.fixture(scope="session")
def fake_env(tmp_path_factory):
    """The environment that gives a model application the fake engine."""
    return {"DROVER_LLAMA_SERVER": str(fake_engine.launcher(tmp_path_factory.mktemp("fake")))}


@pytest.fixture(scope="session")
def chat_gguf():
    return assets.gguf(assets.CHAT)


@pytest.fixture(scope="session")
def embed_gguf():
    return assets.gguf(assets.EMBED)


@pytest.fixture(scope="session")
def rerank_gguf():
    return assets.gguf(assets.RERANK)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    import boto3
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()  # Each holds an endpoint.
    yield boto3.Session().client("s3")
    server.stop()
