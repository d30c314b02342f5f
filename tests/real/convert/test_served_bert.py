"""Converted BERTs as a replica runs them, on the text that a stock engine reads wrongly."""

import random
import unicodedata
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from serve_app.cluster.planning.engine_plan import plan_engine
from serve_app.config.model import ModelConfig
from serve_app.engine.options.wordpiece import KEEP_ACCENTS
from tests.support import assets
from tests.support.checkpoints import MARKED_TEXT, MIXED_TEXT
from tests.support.converted import hub_folder, reference_tokenizer, serving
from tests.support.engines import ask, post, running

ODD_TEXT = [
    "a" * 100 + " " + "b" * 101 + ",c",
    "é" * 100 + "東" + "한" * 34 + " " + "a" * 60 + "\x00" + "b" * 60,
    "a\x0bb\x0cc\x85d \u2581e f\u2028g",
    "[CLS] 한 [MASK] [MÁSK] [SEP]",
    "\u0301",
]
TEXTS = MARKED_TEXT + MIXED_TEXT + ODD_TEXT


def planned(binary, weights, **args):
    config = ModelConfig(source=str(weights), cpus=0.5, slots=1, **args)
    with ExitStack() as held:
        plan = plan_engine("m", config, node_cpus=1, pins=None, report=print, cleanup=held)
    return replace(plan, binary=binary)


async def ids(supervisor, content):
    call = post("/tokenize", {"content": content, "add_special": True}, slots=0)
    return (await ask(supervisor, call))["tokens"]


@pytest.fixture(scope="module")
def tokenizer():
    return reference_tokenizer(hub_folder(assets.EMBED))


async def test_ids_and_embeddings_equal_the_references(each_engine, embed_gguf, tokenizer):
    chance, letters = random.Random(1), "".join(MARKED_TEXT + MIXED_TEXT)
    shuffled = "".join(chance.choices(letters, k=20_000))
    async with running(planned(each_engine, embed_gguf)) as supervisor:
        for text in [*TEXTS, shuffled]:
            assert await ids(supervisor, text) == tokenizer.encode(text).ids, text[:200]
        assert await ids(supervisor, ["한국", 7]) == [*tokenizer.encode("한국").ids, 7]
        texts = MARKED_TEXT + ODD_TEXT
        reply = await ask(supervisor, post("/v1/embeddings", {"input": texts}))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnx = onnxruntime.InferenceSession(assets.onnx_reference(), options)
    for row in reply["data"]:
        tokens = np.array([tokenizer.encode(texts[row["index"]]).ids], np.int64)
        inputs = {"input_ids": tokens, "attention_mask": tokens * 0 + 1}
        wanted = onnx.run(None, inputs | {"token_type_ids": tokens * 0})[0][0].mean(axis=0)
        assert np.dot(row["embedding"], wanted) / np.linalg.norm(wanted) > 0.999
    assert len(reply["data"]) == len(texts)


async def test_both_sides_of_a_rerank_are_normalised(each_engine, rerank_gguf):
    """The converted model's own error is left out: a bare engine scores the reference's ids."""
    tokenizer, query = reference_tokenizer(hub_folder(assets.RERANK)), "대한민국 세계"
    async with running(planned(each_engine, rerank_gguf)) as supervisor:
        call = post("/v1/rerank", {"query": query, "documents": MARKED_TEXT})
        reply = await ask(supervisor, call)
    pairs = [tokenizer.encode((query, text)) for text in MARKED_TEXT]
    assert reply["usage"]["prompt_tokens"] == sum(len(pair.ids) for pair in pairs)

    texts = [query, *MARKED_TEXT]
    letters = (unicodedata.normalize("NFD", text) for text in texts)
    plain = ["".join(c for c in text if unicodedata.category(c) != "Mn") for text in letters]
    with serving(each_engine, rerank_gguf, "--reranking", "--override-kv", KEEP_ACCENTS) as bare:
        assert list(map(bare.tokenize, plain)) == [tokenizer.encode(text).ids for text in texts]
        wanted = dict(enumerate(bare.rerank(plain[0], plain[1:])))
    scores = {row["index"]: row["relevance_score"] for row in reply["results"]}
    assert scores == pytest.approx(wanted, abs=0.02)


async def test_the_users_own_overrides_still_count(engine, embed_gguf, tokenizer):
    args = "--override-kv tokenizer.ggml.bos_token_id=int:103"
    async with running(planned(engine, embed_gguf, engine_args=args)) as supervisor:
        assert await ids(supervisor, "한국") == [103, *tokenizer.encode("한국").ids[1:]]


async def test_other_models_keep_their_text(engine, embed_gguf, chat_gguf, tokenizer, tmp_path):
    assert not planned(engine, chat_gguf).uncased_wordpiece
    ready_made = tmp_path / "ready-made.gguf"
    ready_made.write_bytes(embed_gguf.read_bytes().replace(b"drover.conv", b"others.conv", 1))
    async with running(planned(engine, ready_made)) as supervisor:
        assert len(await ids(supervisor, "b" * 101)) > len(tokenizer.encode("b" * 101).ids)
