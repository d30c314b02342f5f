import unicodedata

import numpy as np
import onnxruntime
import pytest

from serve_app.engine.install.quantize import quantize
from serve_app.store.convert.writer import convert
from tests.support import assets, checkpoints
from tests.support.checkpoints import BERT_IDS, MARKED_TEXT, MIXED_TEXT
from tests.support.converted import hub_folder, reference_tokenizer, serving
from tests.support.forward import Weights, bert_states, cross_encoder_score

SEARCHES = {
    "How many people live in Berlin?": [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
        "Berlin is well known for its museums.",
        "Many people live in cities.",
        "Cats purr.",
        "The river Spree flows through the city, past old mills and new offices. " * 29
        + "About 3.6 million people live in Berlin.",
    ],
    "café": ["A café serves coffee and light meals.", "東京は日本の首都です。", ""],
    "My laptop will not start, and I have tried the charger and the battery. " * 8: [
        "If a laptop does not start, hold the power button down for thirty seconds.",
        "Bananas are yellow.",
    ],
}


def cosine(a, b):
    return np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def converted(folder, target):
    convert(folder, target, name="bert")
    return target


def reference_scores(folder, searches):
    weights, tokenizer = Weights(folder), reference_tokenizer(folder)
    pairs = [tokenizer.encode((query, text)) for query in searches for text in searches[query]]
    return np.array([cross_encoder_score(weights, pair.ids, pair.type_ids) for pair in pairs])


def engine_scores(engine, model, searches):
    with serving(engine, model, "--reranking") as server:
        return np.concatenate([server.rerank(*search) for search in searches.items()])


@pytest.fixture(scope="session")
def tokenizer():
    return reference_tokenizer(hub_folder(assets.EMBED))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return converted(hub_folder(assets.EMBED), tmp_path_factory.mktemp("embed") / "f16.gguf")


@pytest.fixture(scope="module")
def server(each_engine, embedder):
    with serving(each_engine, embedder, "--embeddings") as running:
        yield running


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return converted(hub_folder(assets.RERANK), tmp_path_factory.mktemp("rerank") / "f16.gguf")


@pytest.fixture(scope="session")
def scores():
    return reference_scores(hub_folder(assets.RERANK), SEARCHES)


def test_token_ids_equal_the_reference(server, tokenizer):
    for text in [*MIXED_TEXT, "[CLS] a [MASK] [unused1] ## ##s [SEP]"]:
        assert server.tokenize(text) == tokenizer.encode(text).ids, text


def test_marked_text_differs_only_by_the_engines_accent_stripping(each_engine, embedder, tokenizer):
    """llama.cpp strips such text wrongly (docs/conversion.md). Done for it, the ids are equal."""
    keep = "tokenizer.ggml.normalizer.strip_accents=bool:false"
    with serving(each_engine, embedder, "--embeddings", "--override-kv", keep) as server:
        for text in MARKED_TEXT + MIXED_TEXT:
            letters = unicodedata.normalize("NFD", text)
            stripped = "".join(c for c in letters if unicodedata.category(c) != "Mn")
            assert server.tokenize(stripped) == tokenizer.encode(text).ids, text


def test_embeddings_equal_the_onnx_models(server, tokenizer):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnx = onnxruntime.InferenceSession(assets.onnx_reference(), options)
    texts = [text for text in MIXED_TEXT if text] + SEARCHES["How many people live in Berlin?"]
    cosines = []
    for text, vector in zip(texts, server.embed(texts), strict=True):
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        cosines.append(cosine(vector, onnx.run(None, inputs)[0][0].mean(axis=0)))
    print(f"lowest cosine: {min(cosines):.6f}")
    assert min(cosines) > 0.999


def test_cls_pooling(engine, tmp_path):
    checkpoint = checkpoints.bert()
    checkpoint.files["1_Pooling/config.json"] = {"pooling_mode_cls_token": True}
    model = converted(checkpoint.save(tmp_path), tmp_path / "out.gguf")
    ids = reference_tokenizer(tmp_path).encode("Some words").ids
    states = bert_states(Weights(tmp_path), ids, [0] * len(ids))
    with serving(engine, model, "--embeddings") as server:
        (vector,) = server.embed(["Some words"])
    assert cosine(vector, states[0]) > 0.9999 > cosine(vector, states.mean(axis=0))


def test_rerank_scores_equal_a_numpy_forward_pass(each_engine, reranker, scores):
    found = engine_scores(each_engine, reranker, SEARCHES)
    print(f"scores {scores.round(2)}, errors {(found - scores).round(3)}")
    assert scores.max() > 8 and scores.min() < -10
    assert np.abs(found - scores).max() < 0.25


def test_rerank_scores_survive_quantisation(engine, reranker, scores, tmp_path):
    quantize(engine, reranker, tmp_path / "q8.gguf", "Q8_0")
    error = np.abs(engine_scores(engine, tmp_path / "q8.gguf", SEARCHES) - scores).max()
    print(f"largest error at Q8_0: {error:.3f}")
    assert error < 0.25


@pytest.mark.parametrize("pair", ["[CLS] A [SEP] B:1 [SEP]:1", "[CLS] A [SEP] B [SEP]"])
def test_token_types_change_at_the_very_token(engine, pair, tmp_path):
    """These embeddings have directions to spare, so nothing but rounding may differ."""
    checkpoint = checkpoints.bert(reranker=True)
    checkpoint.tokenizer["post_processor"] = checkpoints.template("[CLS] A [SEP]", pair, BERT_IDS)
    convert(checkpoint.save(tmp_path), tmp_path / "out.gguf", name="tiny", dtype="F32")
    searches = {query: ["", "b", "some words"] for query in ("a", "a longer question")}
    found = engine_scores(engine, tmp_path / "out.gguf", searches)
    np.testing.assert_allclose(found, reference_scores(tmp_path, searches), atol=0.02)
