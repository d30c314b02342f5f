import json
import subprocess
import sys
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import ModelError
from serve_app.store.convert.preflight import (
    metadata_files,
    spec_for,
    weight_files,
)
from tests.support import checkpoints
from tests.support.checkpoints import BERT_IDS, added, bert, byte_level, llama, sequence, template

reranker = partial(bert, reranker=True)
GONE = object()
CONFIG, TOKENIZER, SETTINGS = "config.json", "tokenizer.json", "tokenizer_config.json"
POOLING = "1_Pooling/config.json"


def changed(checkpoint, folder, changes):
    """Saves the small files alone, with a new value at each path into them."""
    for (*path, last), value in changes.items():
        place = checkpoint.files
        for key in path:
            place = place[key]
        if value is GONE:
            del place[last]
        else:
            place[last] = value
    checkpoint.tensors = {}
    return checkpoint.save(folder)


def metadata(checkpoint, folder, changes):
    entries = spec_for(changed(checkpoint, folder, changes)).metadata
    return {key.removeprefix("tokenizer.ggml."): value for key, value in entries.items()}


@pytest.mark.parametrize("model", [llama, bert, reranker])
def test_the_listed_small_files_are_enough(model, tmp_path):
    checkpoint = model()
    checkpoint.files["chat_template.jinja"] = "{{ messages }}"
    whole = spec_for(checkpoint.save(tmp_path / "whole"))
    checkpoint.files = {name: checkpoint.files[name] for name in metadata_files(checkpoint.files)}
    assert spec_for(changed(checkpoint, tmp_path / "small", {})) == whole


def test_no_large_or_stray_file_counts_as_metadata():
    wanted = ["1_Pooling/config.json", "config.json", "model.safetensors.index.json"]
    stray = ["model.safetensors", "onnx/config.json", "../config.json", "trainer_state.json"]
    assert metadata_files(stray + wanted) == wanted


def test_planning_imports_nothing_heavy():
    code = (
        "import sys, serve_app.store.convert.preflight; print({'numpy', 'gguf'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


REFUSALS = [
    (llama, (CONFIG,), GONE, "no config.json"),
    (llama, (CONFIG, "architectures"), ["Qwen2ForCausalLM"], "Qwen2ForCausalLM"),
    (llama, (CONFIG, "architectures"), ["LlamaForSequenceClassification"], "architecture"),
    (llama, (CONFIG, "model_type"), "granite", "granite"),
    (llama, (CONFIG, "auto_map"), {"AutoModelForCausalLM": "own.Model"}, "its own code"),
    (llama, (CONFIG, "quantization_config"), {"quant_method": "awq"}, "awq"),
    (llama, (CONFIG, "quantization"), {"bits": 4}, "already quantised"),
    (llama, (CONFIG, "rope_scaling"), {"rope_type": "llama3", "factor": 8}, "rope scaling"),
    (llama, (CONFIG, "rope_scaling"), {"factor": 2}, "rope scaling"),
    (llama, (CONFIG, "rope_parameters"), {"rope_type": "yarn"}, "rope scaling"),
    (llama, (CONFIG, "rope_parameters"), {"partial_rotary_factor": 0.5}, "partial_rotary"),
    (llama, (CONFIG, "rope_interleaved"), True, "rope_interleaved"),
    (llama, (CONFIG, "attention_bias"), True, "attention_bias"),
    (llama, (CONFIG, "mlp_bias"), True, "mlp_bias"),
    (llama, (CONFIG, "hidden_act"), "gelu", "hidden_act"),
    (llama, (CONFIG, "hidden_size"), GONE, 'lacks "hidden_size"'),
    (llama, (CONFIG, "num_key_value_heads"), 3, "do not fit"),
    (llama, (CONFIG, "num_hidden_layers"), 10**9, "num_hidden_layers"),
    (llama, (CONFIG, "vocab_size"), 100, "only 100 tokens"),
    (llama, (CONFIG, "eos_token_id"), [1, 5, 6, 7], "end-of-reply tokens"),
    (llama, (CONFIG, "eos_token_id"), [1, 99999], "not in its vocabulary"),
    (llama, (TOKENIZER,), GONE, "SentencePiece"),
    (llama, (TOKENIZER, "model", "byte_fallback"), True, "SentencePiece"),
    (llama, (TOKENIZER, "model", "type"), "Unigram", "Unigram"),
    (llama, (TOKENIZER, "model", "ignore_merges"), True, "ignore_merges"),
    (llama, (TOKENIZER, "model", "end_of_word_suffix"), "</w>", "end_of_word_suffix"),
    (llama, (TOKENIZER, "model", "vocab", "twin"), 7, "two tokens"),
    (llama, (TOKENIZER, "normalizer"), {"type": "NFC"}, "NFC"),
    (llama, (TOKENIZER, "pre_tokenizer"), None, "pre-tokenizer"),
    (llama, (TOKENIZER, "pre_tokenizer"), byte_level(add_prefix_space=True), "pre-tokenizer"),
    (llama, (TOKENIZER, "pre_tokenizer"), checkpoints.split_words(r"\p{N}+"), "pre-tokenizer"),
    (llama, (TOKENIZER, "pre_tokenizer"), sequence({"type": "Punctuation"}, byte_level()), "Punct"),
    (llama, (TOKENIZER, "added_tokens", 1, "rstrip"), True, "spaces around"),
    (llama, (TOKENIZER, "post_processor"), template("<s> <s> A", "", {"<s>": 0}), "more than one"),
    (llama, (TOKENIZER, "post_processor"), {"type": "RobertaProcessing"}, "Roberta"),
    (llama, (SETTINGS, "add_prefix_space"), True, "add_prefix_space"),
    (llama, (SETTINGS, "eos_token"), GONE, "no end-of-text"),
    (bert, (CONFIG, "architectures"), ["BertForTokenClassification"], "architecture"),
    (bert, (CONFIG, "hidden_act"), "relu", "hidden_act"),
    (bert, (CONFIG, "position_embedding_type"), "alibi", "alibi"),
    (bert, (CONFIG, "is_decoder"), True, "is_decoder"),
    (bert, (CONFIG, "num_attention_heads"), 5, "multiple"),
    (bert, (TOKENIZER, "model", "type"), "Unigram", "Unigram"),
    (bert, (TOKENIZER, "normalizer", "lowercase"), False, "capitals"),
    (bert, (TOKENIZER, "normalizer", "strip_accents"), False, "accents"),
    (bert, (TOKENIZER, "normalizer", "handle_chinese_chars"), False, "chinese"),
    (bert, (TOKENIZER, "pre_tokenizer"), {"type": "Whitespace"}, "Whitespace"),
    (bert, (TOKENIZER, "post_processor"), None, "[CLS]"),
    (bert, (TOKENIZER, "added_tokens", 0), added(4, "a", special=False, normalized=True), "word"),
    (bert, (SETTINGS, "do_lower_case"), False, "capitals"),
    (bert, ("modules.json",), GONE, "pooled"),
    (bert, ("modules.json", 1, "path"), "../1_Pooling", "usual folders"),
    (bert, ("modules.json", 1, "type"), "sentence_transformers.models.Dense", "Dense"),
    (bert, (POOLING, "pooling_mode_cls_token"), True, "not mean or cls"),
    (bert, (POOLING,), {"pooling_mode": "max"}, "max"),
    (
        bert,
        ("config_sentence_transformers.json",),
        {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
        "before every text",
    ),
    (reranker, (CONFIG, "id2label"), {"0": "no", "1": "yes"}, "2 labels"),
    (reranker, (CONFIG, "type_vocab_size"), 1, "token types"),
    (
        reranker,
        (TOKENIZER, "post_processor"),
        template("[CLS] A [SEP]", "[CLS] A [SEP] [SEP] B [SEP]", BERT_IDS),
        "join a pair",
    ),
]


@pytest.mark.parametrize(("model", "path", "value", "cause"), REFUSALS)
def test_a_refusal_names_its_cause_and_the_way_out(model, path, value, cause, tmp_path):
    with pytest.raises(ModelError) as caught:
        spec_for(changed(model(), tmp_path, {path: value}))
    assert caught.value.code == "unsupported_model"
    assert cause in caught.value.message
    assert "convert_hf_to_gguf.py" in caught.value.message


def test_a_dense_module_after_pooling_is_refused(tmp_path):
    checkpoint = bert()
    checkpoint.files["modules.json"].append({"type": "models.Dense", "path": "2_Dense"})
    with pytest.raises(ModelError, match="Dense"):
        spec_for(checkpoint.save(tmp_path))


def test_an_adapter_is_called_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match="LoRA adapter"):
        spec_for(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"model": {', "not valid JSON"), ("version https://git-lfs.github.com/spec/v1\n", "LFS")],
)
def test_a_damaged_small_file_is_named(content, cause, tmp_path):
    with pytest.raises(ModelError, match=f"tokenizer.json .*{cause}"):
        spec_for(changed(llama(), tmp_path, {(TOKENIZER,): content}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_read_alike_however_they_were_saved(encoding, tmp_path):
    changed(llama(), tmp_path, {("chat_template.jinja",): "é\n{{ messages }}"})
    clean = spec_for(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert spec_for(tmp_path) == clean


def _paths(value, path=()):
    if path:
        yield path
    if isinstance(value, dict | list) and len(value) < 20:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _paths(value[key], (*path, key))


@pytest.mark.parametrize("model", [llama, bert, reranker])
def test_no_value_anywhere_gives_a_traceback(model, tmp_path_factory):
    files = json.dumps(model().files)
    junk = [GONE, None, -1, 0, 1.5, True, "x", "\ud800", [], [None], {}, {"x": []}]

    @settings(derandomize=True, max_examples=80, deadline=None, database=None)
    @given(st.sampled_from([p for p in _paths(json.loads(files)) if p[1:]]), st.sampled_from(junk))
    def check(path, value):
        checkpoint = checkpoints.Checkpoint(json.loads(files), {})
        try:
            spec = spec_for(changed(checkpoint, tmp_path_factory.mktemp("junk"), {path: value}))
        except ModelError as error:
            assert "\n" not in error.message
        else:
            assert json.dumps(spec.metadata, ensure_ascii=False).encode()

    check()


def test_only_the_needed_weights_are_listed(tmp_path):
    llama().save(tmp_path, shards=2)
    listing = [path.name for path in tmp_path.iterdir()] + ["consolidated.safetensors"]
    shards = ["model-00001.safetensors", "model-00002.safetensors"]
    assert weight_files(tmp_path, listing) == shards
    assert weight_files(tmp_path, [*listing, "model.safetensors"]) == ["model.safetensors"]
    with pytest.raises(ModelError, match=r"00002.*missing"):
        weight_files(tmp_path, [name for name in listing if name != shards[1]])
    with pytest.raises(ModelError, match=r"neither model\.safetensors"):
        weight_files(tmp_path, ["pytorch_model.bin"])


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    index = "model.safetensors.index.json"
    (tmp_path / index).write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(ModelError, match="beside it"):
        weight_files(tmp_path, [index, "../other.safetensors"])


def test_rope_settings_in_the_newer_layout(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 123456}
    changes = {(CONFIG, "rope_theta"): GONE, (CONFIG, "rope_parameters"): rope}
    assert metadata(llama(), tmp_path, changes)["llama.rope.freq_base"] == 123456


@pytest.mark.parametrize(
    ("single", "setting", "expected"),
    [("A", None, False), ("<s> A", None, True), ("A", True, True), ("<s> A", False, False)],
)
def test_whether_a_start_token_is_added(single, setting, expected, tmp_path):
    steps = [byte_level(), template(single, "", {"<s>": 0})]
    processor = {"type": "Sequence", "processors": steps}
    changes = {(TOKENIZER, "post_processor"): processor, (SETTINGS, "add_bos_token"): setting}
    found = metadata(llama(), tmp_path, changes)
    assert found["add_bos_token"] is expected
    assert (found["bos_token_id"], found["eos_token_id"], found["add_eos_token"]) == (0, 1, False)


def test_added_tokens_get_their_roles_and_types(tmp_path):
    checkpoint = llama()
    n = len(checkpoint.tokenizer["model"]["vocab"])
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<done>", "<call>"]
    checkpoint.tokenizer["added_tokens"] += [added(n + i, name) for i, name in enumerate(names)]
    changes = {
        ("generation_config.json",): {"eos_token_id": [1, n + 3, n + 4]},
        (SETTINGS, "added_tokens_decoder"): {n + 5: {"content": "<think>", "special": False}},
    }
    found = metadata(checkpoint, tmp_path, changes)
    roles = ("fim_pre", "fim_suf", "fim_mid", "eot", "eom")
    assert [found["tokens"][found[f"{role}_token_id"]] for role in roles] == names
    assert found["token_type"][n - 1 : n + 7] == [1, 3, 3, 3, 3, 3, 4, 5]
    assert len(set(found["tokens"])) == checkpoint.config["vocab_size"]


def test_a_template_file_wins_and_named_templates_are_kept(tmp_path):
    named = [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]
    changes = {
        (SETTINGS, "chat_template"): named,
        ("chat_template.jinja",): "new",
        ("additional_chat_templates/rag.jinja",): "documents",
    }
    found = metadata(llama(), tmp_path, changes)
    assert {key: value for key, value in found.items() if "chat_template" in key} == {
        "tokenizer.chat_template": "new",
        "tokenizer.chat_templates": ["rag", "tool_use"],
        "tokenizer.chat_template.rag": "documents",
        "tokenizer.chat_template.tool_use": "tools",
    }
