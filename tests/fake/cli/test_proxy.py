"""Proxy variables apply to the way out, and never to Drover's own server."""

import ssl
import urllib.request

import openai
import pytest
from huggingface_hub import close_session

import serve_app
from serve_app.compat.runpod.worker import Worker
from serve_app.compat.search.client import Search, SearchFailed
from serve_app.config.variables import Variables
from serve_app.engine.install.archive import download
from tests.support.batches import Batches, prompts
from tests.support.certificates import write_certificate
from tests.support.cluster_states import showing, varied
from tests.support.commands import drover
from tests.support.gguf_files import model_bytes
from tests.support.hub import LoopbackServer
from tests.support.local_api import SCRIPT, FakeBackend
from tests.support.proxy import proxy
from tests.support.search_service import KEY, search_service
from tests.support.store import hub, world

__all__ = ["hub", "proxy", "world"]
WEIGHTS = model_bytes()


@pytest.fixture
def api(monkeypatch, tmp_path):
    with showing(FakeBackend(), varied(), state_dir=str(tmp_path / "state")) as api:
        monkeypatch.setenv("DROVER_URL", api.url)
        yield api


@pytest.fixture
def web():
    with LoopbackServer() as server:
        server.answer = lambda _: (200, {}, WEIGHTS)
        yield server


def test_commands_go_straight_to_the_server(api, proxy, tmp_path):
    assert "large" in drover("status").out and "large" in drover("list").out
    assert drover("run", "m", stdin=b"Hi").out == f"{SCRIPT}\n"
    drover("usage")
    (batch := Batches(tmp_path, api.url)).write(*prompts(2))
    batch.run()
    assert len(batch.results()) == 2 and not batch.errors()
    assert proxy.seen == []


async def test_clients_go_straight_to_the_server(api, proxy):
    job = {"input": {"prompt": "Hi"}}
    assert (await Worker(api.url, None).whole(job))[0]["choices"][0]["text"] == SCRIPT
    async with serve_app.connect(asynchronous=True) as client:
        assert (await client.models.list()).data
    assert proxy.seen == []


@pytest.mark.parametrize("outside", [False, True])
def test_only_an_https_endpoint_elsewhere_is_reached_through_it(web, world, proxy, outside):
    url = web.url.replace("http:", "https:")
    url = proxy.outside(url) if outside else url
    # Neither this server nor the proxy speaks TLS.
    with serve_app.connect(url, max_retries=0) as client, pytest.raises(openai.APIConnectionError):
        client.models.list()
    assert proxy.seen == [url.removeprefix("https://")] * outside


def test_a_direct_client_still_trusts_the_certificates_that_are_named(tmp_path, monkeypatch):
    write_certificate(certificate := tmp_path / "certificate.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    server = LoopbackServer()
    server.answer = lambda _: (200, {}, {"object": "list", "data": [{"id": "m"}]})
    server._server.socket = context.wrap_socket(server._server.socket, server_side=True)
    with server, serve_app.connect(server.url.replace("http:", "https:")) as client:
        assert client.models.list().data[0].id == "m"


def test_a_url_is_fetched_through_it(world, web, proxy):
    assert world.get(f"{proxy.outside(web.url)}/m.gguf").weights.read_bytes() == WEIGHTS
    assert len(proxy.seen) == len(web.requests)


@pytest.mark.parametrize("unset", [(), ("http_proxy", "HTTP_PROXY")], ids=["http", "all"])
def test_the_hub_is_reached_through_it(world, hub, proxy, monkeypatch, request, unset):
    for name in unset:
        monkeypatch.delenv(name)
    hub.publish("org/repo", {"m-Q8_0.gguf": WEIGHTS})
    monkeypatch.setenv("HF_ENDPOINT", proxy.outside(hub.url))
    # The library keeps a client, which has read the variables.
    close_session()
    request.addfinalizer(close_session)
    assert world.get("org/repo").weights.read_bytes() == WEIGHTS
    assert len(proxy.seen) == len(hub.requests)


def test_s3_is_reached_through_it(world, s3, proxy):
    s3.create_bucket(Bucket="proxied")
    s3.put_object(Bucket="proxied", Key="m.gguf", Body=WEIGHTS)
    assert world.get("s3://proxied/m.gguf").weights.read_bytes() == WEIGHTS
    assert f"{s3.meta.endpoint_url}/proxied/m.gguf" in proxy.seen


def test_an_engine_is_downloaded_through_it(world, web, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(urllib.request, "_opener", None)  # It has read the variables.
    url = f"{proxy.outside(web.url)}/llama.zip"
    assert download(url, tmp_path / "archive", "DROVER_LLAMA_SERVER").read_bytes() == WEIGHTS
    assert proxy.seen == [url]


@pytest.mark.parametrize("outside", [False, True])
async def test_a_search_goes_through_it_unless_it_is_local(world, proxy, outside):
    with search_service() as service:
        url = service.env["LANGSEARCH_URL"]
        url = proxy.outside(url) if outside else url
        assert await Search(Variables(service.env | {"LANGSEARCH_URL": url})).find("tides")
    assert proxy.seen == [url] * outside


async def test_the_proxy_never_sees_the_key_of_an_https_search(world, proxy):
    env = {"LANGSEARCH_URL": "https://outside.invalid/search", "LANGSEARCH_API_KEY": KEY}
    with pytest.raises(SearchFailed, match="any proxy"):
        await Search(Variables(env)).find("tides")
    assert proxy.seen == ["outside.invalid:443"]
    assert proxy.refused_headers and KEY not in "".join(proxy.refused_headers)
