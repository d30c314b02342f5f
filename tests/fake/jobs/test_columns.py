import pickle

import pyarrow as pa
import pytest

import serve_app
from serve_app.batch import retries
from serve_app.errors import ConfigError, DroverError
from serve_app.jobs.columns import Completions, Embeddings
from serve_app.jobs.endpoint import EndpointConfig
from tests.support.batch_endpoint import failure


@pytest.fixture
def stage(endpoint):
    def make(kind, **settings):
        made = kind(EndpointConfig(endpoint.url, "secret"), "m", "in", "out", **settings)
        assert "secret" not in repr(made)
        return pickle.loads(pickle.dumps(made))

    return make


def test_each_row_gets_its_own_completion_or_error(stage, endpoint):
    endpoint.fault = lambda body: failure(400, "too_long") if "long" in str(body) else None
    table = pa.table({"n": [1, 2, 3, 4], "in": ["a", None, "long", "b"]})
    result = stage(Completions, system="s", params={"max_tokens": 7})(table).to_pydict()
    assert result.pop("out_error") == [
        None,
        "'in' is null in this row, and not text or messages.",
        "it said too_long",
        None,
    ]
    assert result == table.to_pydict() | {"out": ["s|a", None, None, "s|b"]}
    assert {body["max_tokens"] for body in endpoint.seen} == {7}
    assert endpoint.headers["x-drover-priority"] == "batch"


def test_conversations_and_plain_prompts(stage, endpoint):
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert stage(Completions)(pa.table({"in": [talk]}))["out"].to_pylist() == ["a|b"]
    assert stage(Completions, chat=False)(pa.table({"in": ["c"]}))["out"].to_pylist() == ["c"]
    assert endpoint.prompts() == [None, "c"]


def test_embeddings_go_in_groups_and_a_bad_text_fails_alone(stage, endpoint):
    endpoint.fault = lambda body: failure(400, "empty") if "" in body["input"] else None
    result = stage(Embeddings)(pa.table({"in": [None, *("x" * n for n in range(40))]}))
    assert result["out"].to_pylist() == [None, None, *([n, 0.5] for n in range(1, 40))]
    assert result["out_error"].to_pylist()[1:] == ["it said empty", *[None] * 39]
    assert len(endpoint.seen) == 3 + 16


@pytest.mark.parametrize("kind", [Completions, Embeddings])
def test_every_block_has_the_same_schema(stage, kind):
    blocks = (pa.table({"in": pa.array(rows, pa.string())}) for rows in ([], [None], ["a"]))
    assert len({stage(kind)(block).schema for block in blocks}) == 1


def test_an_outage_fails_the_stage_and_not_the_rows(stage, endpoint, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_CONTACT_S", 0.02)
    endpoint.fault = lambda body: failure(503, "model_unavailable")
    with pytest.raises(DroverError, match="model_unavailable"):
        stage(Completions)(pa.table({"in": ["a", "b"]}))


def test_mistakes_are_named(stage, endpoint):
    with pytest.raises(ConfigError, match=r"no column 'in'; the columns are \['text'\]"):
        stage(Embeddings)(pa.table({"text": ["a"]}))
    with pytest.raises(ConfigError, match="already a column 'out'"):
        stage(Embeddings)(pa.table({"in": ["a"], "out": [1]}))
    for params in (
        {"stream": True},
        {"api_key": "k"},
        {"stop": {1}},
        {"system": "s", "chat": False},
    ):
        with pytest.raises(ConfigError):
            serve_app.add_completions(None, model="m", url=endpoint.url, **params)
