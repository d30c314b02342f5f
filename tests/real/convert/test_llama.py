import json
import subprocess
import sys

import jinja2
import pytest

from serve_app.store.convert.writer import convert
from tests.support import assets, checkpoints
from tests.support.checkpoints import MARKED_TEXT, MIXED_TEXT, byte_level, sequence, split_words
from tests.support.converted import hub_folder, reference_tokenizer, serving
from tests.support.forward import Weights, llama_logprobs

TEXTS = MIXED_TEXT + MARKED_TEXT
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

# The kernel's high-water mark counts mapped pages. On Linux, getrusage counts the parent too.
MEASURED_CONVERSION = """
import re, resource, sys
from pathlib import Path
from serve_app.store.convert.writer import convert

def peak():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

before = peak()
convert(Path(sys.argv[1]), Path(sys.argv[2]), name="SmolLM2")
print(peak() - before)
"""


@pytest.fixture(scope="session")
def folder():
    return hub_folder(assets.CHAT)


@pytest.fixture(scope="session")
def conversion(folder, tmp_path_factory):
    target = tmp_path_factory.mktemp("llama") / "f16.gguf"
    growth = subprocess.check_output([sys.executable, "-c", MEASURED_CONVERSION, folder, target])
    yield target, int(growth)
    target.unlink()


@pytest.fixture(scope="module")
def server(each_engine, conversion):
    with serving(each_engine, conversion[0]) as running:
        yield running


@pytest.fixture(scope="session")
def expected(folder):
    ids = reference_tokenizer(folder).encode("In 1969, the first people to walk on the").ids
    return ids, llama_logprobs(Weights(folder), ids)


def worst_error(server, ids, logprobs):
    found = server.logprobs(ids, 20)
    assert len(found) == 20
    assert max(found, key=found.get) == logprobs.argmax()
    return max(abs(value - logprobs[token]) for token, value in found.items())


def test_memory_stays_below_one_tensor(folder, conversion):
    first, last = Weights(folder).table["model.embed_tokens.weight"]["data_offsets"]
    print(f"peak memory grew by {conversion[1] / 1e6:.0f} MB")
    assert conversion[1] < last - first < conversion[0].stat().st_size / 4


def test_token_ids_equal_the_reference(server, folder):
    reference = reference_tokenizer(folder)
    for text in [*TEXTS, "<|im_start|>user\n hi<|im_end|> <|endoftext|>", "a\x04b\x00"]:
        assert server.tokenize(text) == reference.encode(text).ids, text


def test_log_probabilities_equal_a_numpy_forward_pass(server, expected):
    error = worst_error(server, *expected)
    print(f"largest error in the top 20 log-probabilities: {error:.4f}")
    assert error < 0.05


def test_it_chats_in_its_own_template_and_stops(server, folder):
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    prompt = jinja2.Template(template).render(messages=QUESTION, add_generation_prompt=True)
    assert server.post("/apply-template", messages=QUESTION)["prompt"] == prompt
    reply = server.post("/v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=40)
    assert reply["usage"]["prompt_tokens"] == len(reference_tokenizer(folder).encode(prompt).ids)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "shape", "dtype"),
    [
        (byte_level(), False, {"kv_heads": 4}, "F32"),
        (sequence({"type": "Digits", "individual_digits": True}, byte_level()), False, {}, "F16"),
        (split_words(r"\p{N}{1,3}"), True, {"head": 32}, "F16"),
        (split_words(r"\p{N}{1,3}"), False, {"tied": True}, "F16"),
        (split_words(r"\p{N}"), False, {"kv_heads": 1}, "BF16"),
    ],
    ids=["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2"],
)
def test_other_tokenizers_and_shapes(
    each_engine, pre_tokenizer, ignore_merges, shape, dtype, tmp_path
):
    checkpoint = checkpoints.llama(**shape)
    checkpoint.tokenizer["pre_tokenizer"] = pre_tokenizer
    checkpoint.tokenizer["model"]["ignore_merges"] = ignore_merges
    checkpoint.tokenizer["post_processor"] = checkpoints.template("<s> A", "<s> A B", {"<s>": 0})
    checkpoint.save(tmp_path, dtype)
    # llama.cpp would take this name for Phi-3's.
    convert(tmp_path, tmp_path / "out.gguf", name="Delphi-3B", dtype=dtype)
    reference = reference_tokenizer(tmp_path)
    with serving(each_engine, tmp_path / "out.gguf") as server:
        for text in [*TEXTS, "a </s>  b"]:
            assert server.tokenize(text) == reference.encode(text).ids, text
        ids = reference.encode(TEXTS[0]).ids
        error = worst_error(server, ids, llama_logprobs(Weights(tmp_path), ids))
    assert error < (0.2 if dtype == "BF16" else 0.03)


def test_further_end_tokens_end_a_reply(engine, tmp_path):
    checkpoint = checkpoints.llama()
    vocab = checkpoint.tokenizer["model"]["vocab"]
    checkpoint.files["generation_config.json"] = {"eos_token_id": [1, vocab["x"], vocab["y"]]}
    convert(checkpoint.save(tmp_path), tmp_path / "out.gguf", name="tiny")
    with serving(engine, tmp_path / "out.gguf") as server:
        replies = [
            server.post("/completion", prompt="a", n_predict=3, logit_bias=[[vocab[token], 100]])
            for token in "xyz"
        ]
    assert [reply["stop_type"] for reply in replies] == ["eos", "eos", "limit"]
