"""Finding the endpoint and its key, from the command and from Python."""

import contextlib

import pytest

import serve_app
from serve_app.errors import ConfigError
from serve_app.jobs import endpoint as finding
from serve_app.jobs.endpoint import DEFAULT_URL, locate
from tests.support.batches import prompts

CONFIG = """
applications:
  - {name: m, route_prefix: null, import_path: "serve_app:build_model", args: {source: a/b}}
"""
ASK = {"model": "m", "messages": [{"role": "user", "content": "a"}]}


def test_what_is_asked_for_beats_the_environment(monkeypatch):
    monkeypatch.setattr(finding, "_ask_cluster", lambda address: f"via {address}")
    monkeypatch.setattr(finding, "_in_ray", lambda: False)
    assert locate() == DEFAULT_URL
    monkeypatch.setattr(finding, "_in_ray", lambda: True)
    assert locate() == "via auto"
    monkeypatch.setattr(finding, "_in_ray", lambda: False)
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with pytest.raises(ConfigError, match="a dashboard's"):
        locate()
    monkeypatch.setenv("RAY_ADDRESS", "env:6379")
    assert locate() == "via env:6379"
    monkeypatch.setenv("DROVER_URL", "localhost:9/llm/v1/")
    assert locate() == "http://localhost:9/llm"
    assert locate("https://localhost") == "https://localhost"
    assert locate(address="own:6379") == "via own:6379"


@pytest.mark.parametrize(
    "url", ["ftp://h", "http://", "h:port", "http://u:secret@h", "h?key=secret"]
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(ConfigError) as refused:
        locate(url)
    assert "secret" not in str(refused.value)


def test_the_command_takes_its_key_from_the_environment(batch, endpoint, monkeypatch):
    monkeypatch.setenv("DROVER_URL", f"{endpoint.url}/v1")
    batch.url = None
    for count, (name, value) in enumerate(
        [("DROVER_API_KEYS", " 1, b"), ("DROVER_API_KEY", "2\n")], 1
    ):
        monkeypatch.setenv(name, value)
        batch.write(*prompts(count))
        batch.run()
        assert endpoint.headers["authorization"] == f"Bearer {count}"


def test_a_config_is_served_only_while_it_is_needed(batch, endpoint, monkeypatch, tmp_path):
    events = []

    @contextlib.contextmanager
    def serving(file, address):
        events.append((list(file.models), address))
        yield endpoint
        events.append(batch.written())

    monkeypatch.setattr("serve_app.cli.batch.serving", serving)
    (config := tmp_path / "serve.yaml").write_text(CONFIG)
    batch.write(*prompts(2))
    assert "without --config" in batch.run("--config", str(config), status=2).err
    batch.url = None
    for _ in range(2):
        batch.run("--config", str(config))
    assert events == [(["m"], None), 2]
    # On a shared cluster, a run that was killed at its very end has left its models behind.
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    batch.run("--config", str(config))
    assert events[2:] == [(["m"], "127.0.0.1:1"), 2]


def test_connect_uses_neither_openais_key_nor_a_proxy(endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serve_app.connect(endpoint.url, max_retries=0) as client:
        assert client.chat.completions.create(**ASK).choices[0].message.content == "a"
    assert endpoint.headers["authorization"] == "Bearer none"
    assert "x-drover-priority" not in endpoint.headers


async def test_connect_asynchronously_for_background_work(endpoint, monkeypatch):
    monkeypatch.setenv("DROVER_URL", endpoint.url)
    monkeypatch.setenv("DROVER_API_KEY", "k")
    async with serve_app.connect(asynchronous=True, background=True) as client:
        assert (await client.chat.completions.create(**ASK)).choices[0].message.content == "a"
    assert endpoint.headers["authorization"] == "Bearer k"
    assert endpoint.headers["x-drover-priority"] == "batch"
