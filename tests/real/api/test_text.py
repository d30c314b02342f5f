"""Text completions, llama.cpp's own routes, embeddings and reranking."""

import base64
import math
import struct
from contextlib import closing

import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from openai.types import CreateEmbeddingResponse

from tests.support.api_clients import TEXT, error_of
from tests.support.local_api import EngineBackend, serving

COUNT = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 3}


def test_logprobs_have_the_completions_shape(api):
    (choice,) = api.whole(TEXT, **COUNT, logprobs=1).choices
    assert choice.logprobs.tokens == [" ", "4", ","]
    assert choice.logprobs.text_offset == [8, 9, 10]
    assert choice.logprobs.top_logprobs[1] == {"4": choice.logprobs.token_logprobs[1]}
    streamed = api.stream(TEXT, **COUNT, logprobs=0).choices()[:-1]
    assert [c["logprobs"]["text_offset"] for c in streamed] == [[8], [9], [10]]


def test_echo_and_several_prompts(api):
    tokens = api.post("/tokenize", content="7, 8,").json()["tokens"]
    assert api.post("/detokenize", tokens=tokens).json() == {"content": "7, 8,"}
    ask = COUNT | {"prompt": ["1, 2, 3,", tokens], "echo": True}
    whole, stream = api.whole(TEXT, **ask), api.stream(TEXT, **ask)
    assert [choice.text for choice in whole.choices] == ["1, 2, 3, 4,", "7, 8, 9,"]
    assert stream.text(1) == "7, 8, 9,"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8 + len(tokens), 6)
    error = error_of(api.post(TEXT, **ask | {"logprobs": 1, "max_tokens": 0}), 400)
    assert error["param"] == "echo"
    assert "logprobs" in error["message"]


def test_fill_in_the_middle(api):
    ask = {"prompt": "def f(", "suffix": "):", "max_tokens": 2, "ignore_eos": True}
    assert error_of(api.post(TEXT, **ask), 400)["param"] == "suffix"
    assert error_of(api.post("/infill", input_prefix="a", input_suffix="b"), 400)
    whole = api.whole(TEXT, model="tools", **ask)
    longer = api.stream(TEXT, model="tools", **ask | {"suffix": "):\n    return 1"})
    assert (whole.usage.completion_tokens, longer.finish()) == (2, "length")
    assert longer.usage["prompt_tokens"] > whole.usage.prompt_tokens
    wanted = ["tokens_evaluated", "timings/predicted_n"]
    native = {"input_prefix": "def f(", "input_suffix": "):", "response_fields": wanted}
    reply = api.post("/infill", model="tools", n_predict=1, **native).json()
    assert reply == dict(zip(wanted, (whole.usage.prompt_tokens, 1), strict=True))
    *pieces, last = api.events("/infill", model="tools", n_predict=1, **native)
    assert last == reply and all("content" in piece for piece in pieces)


def test_llm_ls(api):
    headers = {"user-agent": "llm-ls/0.5.3; rust/unknown; ide/Neovim"}
    body = '{"model":"tools","prompt":"int f(","stream":false,"parameters":{"max_new_tokens":60}}'
    reply = api.http.post(TEXT, content=body, headers=headers).json()
    assert isinstance(reply["choices"][0]["text"], str)
    assert 0 < reply["usage"]["completion_tokens"] <= 60
    short = api.post(
        TEXT, headers, prompt="1, 2,", parameters={"max_new_tokens": 2, "do_sample": False}
    )
    assert short.json()["choices"][0]["text"] == " 3"
    (detail,) = api.post(TEXT, headers, prompt="a " * 600).json()["detail"]
    assert {name: type(value) for name, value in detail.items()} == dict.fromkeys(detail, str)
    assert (set(detail), detail["type"]) == ({"loc", "msg", "type"}, "context_length_exceeded")


def test_the_native_completion_route(api):
    response = api.post("/completion", **COUNT, id_slot=99)
    assert (response.json()["content"], response.json()["model"]) == (" 4,", "chat")
    assert response.json()["generation_settings"]["stream"] is False
    events = api.events("/completion", **COUNT)
    assert ("".join(event["content"] for event in events), events[-1]["stop"]) == (" 4,", True)
    assert ".gguf" not in f"{response.text}{events}"


def test_embeddings(api):
    ask = {"model": "embed", "input": ["a cat", "a kitten", "tax law"]}
    reply = api.post("/v1/embeddings", **ask).json()
    checked = CreateEmbeddingResponse.model_validate(reply, strict=True)
    cat, kitten, tax = (item.embedding for item in checked.data)
    assert math.dist(cat, kitten) < math.dist(cat, tax)
    assert (checked.model, checked.usage.prompt_tokens) == ("embed", 12)
    short = api.post("/v1/embeddings", **ask, dimensions=8, encoding_format="base64").json()
    vector = struct.unpack("<8f", base64.b64decode(short["data"][0]["embedding"]))
    assert vector == pytest.approx([value / math.hypot(*cat[:8]) for value in cat[:8]], abs=0.01)
    assert api.openai.embeddings.create(**ask).data[2].embedding == pytest.approx(tax, abs=0.01)
    assert "384" in error_of(api.post("/v1/embeddings", **ask, dimensions=385), 400)["message"]
    too_long = error_of(api.post("/v1/embeddings", model="embed", input="a " * 600), 400)
    assert too_long["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        api.openai.embeddings.create(model="embed", input=[[9906, 1917]])
    langchain = OpenAIEmbeddings(
        base_url=f"{api.url}/v1", api_key="-", model="embed", check_embedding_ctx_length=False
    )
    assert langchain.embed_query("a cat") == pytest.approx(cat, abs=0.01)


def test_many_inputs_keep_their_order_and_count(api):
    words = ["cat", "dog", "law"]
    few = api.openai.embeddings.create(model="embed", input=words)
    many = api.openai.embeddings.create(model="embed", input=words * 50)
    assert [item.index for item in many.data] == list(range(150))
    assert many.usage.prompt_tokens == 50 * few.usage.prompt_tokens
    for item in many.data:
        assert item.embedding == pytest.approx(few.data[item.index % 3].embedding, abs=0.02)


def test_an_input_longer_than_the_engines_usual_batch_is_embedded(engine, chat_gguf):
    backend = EngineBackend(engine)
    try:
        backend.add("long", chat_gguf, "embed", 1024, slots=1, engine_args="--pooling mean")
        with serving(backend) as api:
            reply = api.openai.embeddings.create(model="long", input=" a" * 1000)
    finally:
        backend.close()
    assert (reply.usage.prompt_tokens, len(reply.data[0].embedding)) == (1000, 576)


def test_rerank(api):
    documents = ["Bananas are yellow.", {"text": "Paris is the capital of France."}, "Dogs bark."]
    ask = {"model": "rerank", "query": "What is the capital of France?", "documents": documents}
    best, second = api.post("/v1/rerank", **ask, top_n=2, return_documents=True).json()["results"]
    assert (best["index"], best["document"]) == (1, documents[1])
    assert best["relevance_score"] > second["relevance_score"]
    assert error_of(api.post("/v1/rerank", **ask | {"documents": ["a " * 600]}), 400)
    assert error_of(api.post("/v1/rerank", **ask | {"model": "embed"}), 400)["code"] == "wrong_task"


def test_a_long_input_is_cut_only_when_that_is_asked_for(api):
    def vector(text, **more):
        return api.post("/v1/embeddings", model="embed", input=text, **more).json()["data"][0][
            "embedding"
        ]

    long = "a " * 510 + "b " * 510
    refused = error_of(api.post("/v1/embeddings", model="embed", input=long), 400)
    assert "`truncate: true` in the model's config" in refused["message"]
    assert vector(long, truncate=True) == pytest.approx(vector("a " * 510), abs=1e-3)
    assert vector(long, truncate="START") == pytest.approx(vector("b " * 510), abs=1e-3)


def test_a_model_can_cut_inputs_for_clients_that_cannot_ask(engine, embed_gguf):
    with closing(EngineBackend(engine)) as backend:
        backend.add("e", embed_gguf, "embed", truncate=True)
        with serving(backend) as api:
            reply = api.openai.embeddings.create(model="e", input=["| 1 " * 900, "a"])
            assert reply.usage.prompt_tokens == 512 + 3
            assert api.post("/v1/embeddings", input="a " * 900, truncate=False).status_code == 400


def test_rerank_scores_and_cuts(api):
    def scores(path, *documents, **more):
        reply = api.post(
            path, model="rerank", query="What causes tides?", documents=documents, **more
        )
        return [item["relevance_score"] for item in reply.json()["results"]]

    good, bad = "The moon causes tides.", "Bread needs yeast."
    raw, squashed = scores("/rerank", good, bad), scores("/v2/rerank", good, bad)
    assert squashed == pytest.approx([1 / (1 + math.exp(-score)) for score in raw], abs=1e-3)
    assert raw[1] < 0 < squashed[1] < 0.1 < 0.9 < squashed[0] < 1
    cut = scores("/v1/rerank", f"{good} {bad}", max_tokens_per_doc=5)
    assert cut == pytest.approx(raw[:1], abs=0.05)
    assert len(scores("/v2/rerank", good * 300)) == 1


def test_props_name_no_path(api, chat_gguf):
    reply = api.http.get("/props", params={"model": "tools"})
    assert reply.json()["default_generation_settings"]["n_ctx"] == 512
    assert "<tool_call>" in reply.json()["chat_template"]
    assert chat_gguf.parent.name not in reply.text
