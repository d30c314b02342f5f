"""Batches, clients and columns through the real API, engine and models."""

import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import serve_app
from serve_app.jobs.columns import Completions, Embeddings
from serve_app.jobs.endpoint import EndpointConfig
from tests.support.batches import SETTINGS, Batches, prompts, read_results
from tests.support.examples import examples, run_shell
from tests.support.local_api import EngineBackend, serving
from tests.support.waiting import soon

KEY = "batch-test-key"
FRANCE = {"prompt": "Berlin is the capital of Germany. The capital of France is"}
SHORT = {"max_tokens": 2, "temperature": 0}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def api(engine, chat_gguf, embed_gguf):
    backend = EngineBackend(engine)
    with pytest.MonkeyPatch.context() as patch:
        for name in SETTINGS:
            patch.delenv(name, raising=False)
        patch.setenv("DROVER_API_KEYS", KEY)
        try:
            backend.add("chat", chat_gguf, slots=2, aliases=["smollm2"])
            backend.add("embed", embed_gguf, "embed", 128)
            with serving(backend, key=KEY, model="chat") as api:
                yield api
        finally:
            backend.close()


@pytest.fixture
def batch(api, tmp_path):
    return Batches(tmp_path, api.url, "chat")


def test_every_form_of_line(batch):
    batch.write(
        {"custom_id": "openai", "url": "/v1/completions", "body": FRANCE | SHORT},
        {"custom_id": "short"} | FRANCE | SHORT,
        {"id": "runpod", "input": FRANCE | SHORT | {"stream": True}},
        {"custom_id": "chat", "messages": HI} | SHORT,
        {"custom_id": "models", "input": {"openai_route": "/v1/models"}},
        {"custom_id": "vector", "model": "embed", "input": "a cat"},
        {"custom_id": "long", "prompt": "word " * 600},
        {"custom_id": "typo", "model": "chta", "prompt": "a"},
        {"custom_id": "task", "model": "embed", "prompt": "a"},
    )
    assert "6 succeeded, 3 failed" in batch.run("--patience", "0.1", status=1).out
    bodies = {name: result["response"]["body"] for name, result in batch.by_id().items()}
    for name in ("openai", "short", "runpod"):
        assert "Paris" in bodies[name]["choices"][0]["text"]
    assert bodies["chat"]["choices"][0]["message"]["content"]
    assert [model["id"] for model in bodies["models"]["data"]] == ["chat", "embed"]
    assert len(bodies["vector"]["data"][0]["embedding"]) == 384
    codes = {line: result["error"]["code"] for line, result in batch.errors().items()}
    assert codes == {7: "context_length_exceeded", 8: "model_not_found", 9: "wrong_task"}


def test_the_first_example_in_the_docs(api, tmp_path):
    found = examples("jobs.md")
    # The others need a cluster, and are run with the tests that have one.
    assert list(found) == ["local", "job", "config", "client", "data"]
    printed = run_shell(found["local"], tmp_path, os.environ | {"DROVER_URL": api.url})
    assert "3 succeeded, 0 failed" in printed
    results = read_results(tmp_path / "results.jsonl")
    assert sorted(result["custom_id"] for result in results) == ["openai", "runpod", "short"]


def test_a_wrong_key_or_model_writes_nothing(batch, monkeypatch):
    batch.write(*prompts(3))
    batch.model = "chta"
    assert "The models are: chat, embed" in batch.run("--patience", "0.1", status=1).err
    monkeypatch.setenv("DROVER_API_KEY", "wrong")
    assert "refused the API key" in batch.run(status=1).err
    assert not batch.out.exists()


def test_an_interactive_request_passes_a_batch_that_outlives_its_engine(batch, api):
    api.wait_until_idle()
    api.records.clear()

    def meanwhile():
        soon(batch.written)
        before = len(api.records)
        reply = api.post("/v1/completions", prompt="Hi", max_tokens=1)
        passed_by = api.records.index(api.record(reply)) - before
        api.backend.kill("chat")
        return reply.status_code, passed_by

    batch.write(*prompts(16, max_tokens=10, ignore_eos=True))
    with ThreadPoolExecutor() as pool:
        interactive = pool.submit(meanwhile)
        assert "160 generated" in batch.run().out
    status, passed_by = interactive.result()
    assert status == 200
    assert passed_by <= 2 + 1  # Those in the two slots, and one that was already on its way out.
    assert len(batch.by_id()) == 16


def test_connect(api):
    with serve_app.connect(api.url) as client:
        reply = client.chat.completions.create(model="chat", messages=HI, **SHORT)
    assert reply.choices[0].message.content


def test_columns(api):
    endpoint = EndpointConfig(api.url, KEY)
    table = pa.table({"text": [FRANCE["prompt"], "word " * 600]})
    table = Completions(endpoint, "chat", "text", "next", SHORT, chat=False)(table)
    good, bad = Embeddings(endpoint, "embed", "text", "vector")(table).to_pylist()
    assert "Paris" in good["next"]
    with serve_app.connect(api.url) as client:
        (alone,) = client.embeddings.create(model="embed", input=good["text"]).data
    assert good["vector"] == pytest.approx(alone.embedding, abs=1e-3)
    assert (bad["next"], bad["vector"]) == (None, None)
    assert "maximum context length" in bad["next_error"] and "128" in bad["vector_error"]
