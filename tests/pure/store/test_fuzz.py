"""Damaged headers, sources and Ollama files give a result or a clear error, and give it quickly."""

import hashlib
import io
import json
import struct
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from serve_app.config.model import ModelConfig
from serve_app.config.paths import redacted
from serve_app.errors import ConfigError, ModelError
from serve_app.store import choice
from serve_app.store.gguf_file import GgufFile, read_gguf
from serve_app.store.header import header_of
from serve_app.store.header_only import copy_header
from serve_app.store.ollama.find import _modelfile
from serve_app.store.ollama.layouts import ollama_only
from serve_app.store.ollama.manifest import Manifest
from serve_app.store.ollama.modelfile import Modelfile, modelfile_notes
from serve_app.store.source import HubSource, LocalSource, RemoteSource, parse_source
from serve_app.store.verify import verify_model
from tests.support.fuzzing import NUMBERS, fuzz, json_text, mutate_bytes, mutate_json, mutate_text

CLEAR = (ConfigError, ModelError)


def string(text):
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def typed(value):
    """The GGUF type and bytes that are nearest to a JSON value."""
    if isinstance(value, bool):
        return 7, bytes([value])
    if isinstance(value, int):
        return (10 if value >= 0 else 11), struct.pack("<Q", value % 2**64)
    if isinstance(value, float):
        return 12, struct.pack("<d", value)
    if isinstance(value, list):
        items = [typed(item) for item in value]
        head = struct.pack("<IQ", items[0][0] if items else 4, len(items))
        return 9, head + b"".join(data for _, data in items)
    return 8, string(str(value))


def gguf(keys, shape=(8, 2), kind=0, offset=0):
    data = struct.pack("<4sIQQ", b"GGUF", 3, 1, len(keys))
    for key, value in keys.items():
        number, encoded = typed(value)
        data += string(key) + struct.pack("<I", number) + encoded
    data += string("blk.0.attn_q.weight")
    return data + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset) + bytes(128)


KEYS = {
    "general.architecture": "llama",
    "general.type": "model",
    "general.alignment": 32,
    "general.file_type": 7,
    "llama.block_count": 1,
    "llama.context_length": 2048,
    "llama.pooling_type": 0,
    "llama.attention.head_count": [2, 2],
    "tokenizer.ggml.tokens": ["a", "<|fim_prefix|>", ""],
    "tokenizer.chat_template": "{{ messages }}<|im_start|>",
    "split.count": 1,
    "split.no": 0,
}


def damaged_gguf(rng):
    if (kind := rng.randrange(3)) == 0:
        return mutate_bytes(rng, gguf(KEYS))
    if kind == 1:
        keys = mutate_json(rng, KEYS, ["clip", "adapter", "bert"])
        return gguf(keys if isinstance(keys, dict) else {})
    numbers = [number % 2**64 for number in NUMBERS]
    shape = rng.choices(numbers, k=rng.randrange(6))
    return gguf(KEYS, shape, rng.randrange(45), rng.choice(numbers))


def describe(path):
    files = verify_model(path, "model")
    header = header_of(files)
    ollama_only(files[0])
    # Planning makes lists with an item for each layer.
    assert len([0] * header.layers) < 2**20 and len(header.quantisation) < 20


def brief(parse):
    """An error that quotes a megabyte of its input names no cause."""

    def checked(case):
        try:
            parse(case)
        except CLEAR as error:
            assert len(error.message) < 20_000, error.message[:200]
            raise

    return checked


def test_gguf_files(tmp_path):
    def parse(data):
        (tmp_path / "m.gguf").write_bytes(data)
        describe(tmp_path / "m.gguf")

    assert all(fuzz(brief(parse), damaged_gguf, clear=CLEAR, cases=600))


@pytest.mark.parametrize("size_is_known", [True, False])
def test_remote_gguf_headers(tmp_path, size_is_known):
    def parse(data):
        size = len(data) if size_is_known else None
        copy_header(lambda start, end: data[start:end], size, tmp_path / "m.gguf")
        describe(tmp_path / "m.gguf")

    assert all(fuzz(brief(parse), damaged_gguf, clear=CLEAR))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("<4sIQQ", b"GGUF", 3, 2**60, 0), "impossible number of entries"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 0, 2**60), "impossible number of entries"),
        (struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 2**60), "impossibly long string"),
        (struct.pack("<4sIQQQIIQ", b"GGUF", 3, 0, 1, 0, 9, 8, 2**60), "impossibly long array"),
        (gguf(KEYS, shape=(2**60, 2**60)), "impossibly large"),
        (gguf(KEYS, offset=2**63), "impossibly large"),
        (gguf(KEYS | {"general.alignment": 2**63}), "impossibly large"),
        (gguf(KEYS | {"llama.block_count": 2**60}), "impossible number of layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_claims_too_much_is_refused(tmp_path, data, cause):
    copy_header(lambda start, end: data[start:end], None, tmp_path / "m.gguf")
    with pytest.raises(ModelError, match=cause):
        verify_model(tmp_path / "m.gguf", "model")


def test_many_short_arrays_are_not_read_many_times():
    class Counted(io.BytesIO):
        total = 0

        def read(self, count):
            self.total += len(data := super().read(count))
            return data

    data = gguf({f"key{n}": ["a"] for n in range(5000)})
    read_gguf(Path("m.gguf"), file := Counted(data), len(data))
    assert file.total < 10 * len(data)


SOURCES = [
    *("org/repo", "org/repo:Q4_K_M", "org/repo/sub/m-00001-of-00002.gguf", "org/repo:m.gguf"),
    *("/models/m.gguf", "~/models:Q8_0", "./m.gguf", "file:///models/a%20b.gguf"),
    *("hf.co/org/repo:Q8_0", "hf://org/repo/m.gguf", "ollama://host:80/name/model:8b"),
    "https://huggingface.co/org/repo/resolve/refs/pr/7/m.gguf?download=true",
    "https://huggingface.co/org/repo?show_file_info=sub%2Fm.gguf",
    "https://user:word@models.invalid:8443/m.gguf?signature=abc#part",
    *("http://[::1]:8000/m.gguf", "s3://bucket/models:Q4_0", "gs://bucket/m.gguf"),
]
SOURCE_WORDS = [".gguf", ":latest", "%2F", "%2e%2e", "%0A", "%ff", "/tree/", "[::", "℀", "a:"]


def test_sources():
    def parse(case):
        redacted(case[0])
        source = parse_source(*case)
        assert "\0" not in str(source)
        if isinstance(source, HubSource):
            assert ".." not in f"{source.repo}/{source.path}/{source.revision}".split("/")
        elif isinstance(source, RemoteSource):
            assert urlsplit(source.url).hostname
        elif isinstance(source, LocalSource):
            assert source.path

    def make(rng):
        revision = mutate_text(rng, "refs/pr/7") if rng.random() < 0.1 else None
        return mutate_text(rng, rng.choice(SOURCES), SOURCE_WORDS), revision

    assert all(fuzz(brief(parse), make, clear=ConfigError, cases=1500))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("file:///a%00b.gguf", "NUL"), ("https://" + "a:" * 500_000, "characters")],
    ids=["NUL", "long"],
)
def test_a_source_that_can_name_nothing_is_refused(text, cause):
    assert fuzz(redacted, lambda rng: text, cases=1).refused == 0
    with pytest.raises(ConfigError, match=cause):
        parse_source(text)


def test_the_names_in_a_repository():
    names = ["m-Q4_K_M.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "mmproj-m-f16.gguf", "mtp-m.gguf"]

    def parse(case):
        weights = choice.choose(*case, "model", "org/repo")
        choice.projector_for(weights, case[0], one_model=False)
        choice.other_quants_of(weights, case[0])
        assert weights in choice.shards(weights)

    def make(rng):
        # No file system or store has longer names.
        some = [mutate_text(rng, name, ["_K", "q4", "-00000", "99999"])[:1024] for name in names]
        return some, rng.choice([None, "Q8_0", "m", "mtp"])

    assert all(fuzz(parse, make, clear=CLEAR))


TEMPLATE = "{{ if .System }}<|im_start|>{{ .System }}{{ end }} [INST] {{ .Prompt }} "
OLLAMA_FILES = {
    "config": {"renderer": "", "remote_host": ""},
    "params": {"temperature": 0.6, "stop": ["<|im_end|>", "User:"], "num_ctx": 9, "num_predict": 9},
    "messages": [{"role": "user", "content": "Hi"}],
}


def notes_on(modelfile, jinja="{{ messages }}"):
    weights = GgufFile(Path("m.gguf"), 0, {"tokenizer.chat_template": jinja}, (), 0)
    return modelfile_notes(modelfile, weights, ModelConfig(source="ollama://m"))


def test_ollama_manifests(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    path = tmp_path / "manifests/registry.ollama.ai/library/m/latest"
    path.parent.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()

    def digest(kind):
        return f"sha256-{hashlib.sha256(kind.encode()).hexdigest()}"

    def make(rng):
        damaged = rng.choice([*OLLAMA_FILES, "template", "manifest", "manifest"])
        blobs = {kind: json.dumps(value).encode() for kind, value in OLLAMA_FILES.items()}
        blobs["template"] = TEMPLATE.encode()
        if damaged in OLLAMA_FILES:
            blobs[damaged] = json_text(rng, OLLAMA_FILES[damaged]).encode(errors="surrogatepass")
        elif damaged == "template":
            blobs[damaged] = mutate_bytes(rng, blobs[damaged])
        config, *layers = (
            {"mediaType": f"application/vnd.ollama.image.{k}", "digest": digest(k), "size": len(v)}
            for k, v in blobs.items()
        )
        manifest = {"config": config, "layers": layers}
        text = json_text(rng, manifest) if damaged == "manifest" else json.dumps(manifest)
        return text.encode(errors="surrogatepass"), blobs

    def parse(case):
        path.write_bytes(case[0])
        for kind, data in case[1].items():
            (tmp_path / "blobs" / digest(kind)).write_bytes(data)
        "".join(notes_on(_modelfile(Manifest(parse_source("ollama://m"))))).encode()

    assert all(fuzz(brief(parse), make, clear=CLEAR))


def with_template(case):
    return notes_on(Modelfile(case[0], "", False, False, {}), case[1])


def test_ollama_templates():
    def make(rng):
        template = rng.choice([TEMPLATE, " {{ .Prompt }} ", "<start_of_turn>{{ .Suffix }}"])
        return mutate_text(rng, template, ["<", "[A", "{{-"]), rng.choice(["", "<|im_start|>"])

    assert all(fuzz(brief(with_template), make, clear=ConfigError))


@pytest.mark.parametrize(
    "case",
    [
        (" " * 10**6 + "x", "{{ a }}"),
        ("{{" * 10**6, "{{ a }}"),
        ("".join(f"<{n}>" for n in range(200_000)), "<1" * 10**6),
    ],
    ids=["spaces", "open actions", "markers"],
)
def test_a_long_ollama_template_takes_no_long_time(case):
    assert fuzz(with_template, lambda rng: case, cases=1).refused == 0
