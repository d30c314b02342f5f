import cProfile
import os
import random
import struct
import sys
from contextlib import suppress

import gguf
import numpy as np
import pytest

from serve_app.errors import ConfigError, DroverError, ModelError
from serve_app.store.gguf_file import BLOCKS, read_gguf
from serve_app.store.header import header_of
from serve_app.store.verify import verify_file, verify_model
from tests.support.gguf_files import adapter_bytes, model_bytes, projector_bytes, write_gguf

KEYS = {"llama.block_count": 2, "llama.attention.head_count": [4, 4], "tokens": ["a", "bc"]}


def test_block_sizes_agree_with_the_gguf_library():
    known = {int(kind): sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert {kind: known[kind] for kind in BLOCKS} == BLOCKS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"tjgg\3\0\0\0", "old GGML"),
        (b'\x10\0\0\0\0\0\0\0{"a":', "safetensors"),
        (bytes(100), "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 1), "impossible number"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "no weights"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, data, message):
    (path := tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        verify_model(path, "model")


def test_a_cut_anywhere_is_found(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", keys=KEYS)
    size = verify_file(path).size
    for length in (size - 1, size // 2, *range(700, 0, -1)):
        os.truncate(path, length)
        with pytest.raises(ModelError, match="cut off"):
            verify_file(path)


def test_a_garbled_header_never_escapes_as_another_exception(tmp_path):
    data, dice, path = model_bytes(keys=KEYS), random.Random(0), tmp_path / "m.gguf"
    for _ in range(500):
        garbled = bytearray(data)
        garbled[dice.randrange(600)] = dice.choice([0, 1, 8, 9, 127, 255])
        path.write_bytes(garbled)
        with suppress(DroverError):
            assert header_of(verify_model(path, "model")).layers >= 0


def test_a_40_gb_file_with_a_large_vocabulary_is_checked_without_decoding_it(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "big.gguf", "llama")
    writer.add_token_list([f"token{n}" for n in range(150_000)])
    for n in range(800):
        writer.add_tensor_info(f"t{n}", (5000, 5000), np.dtype("float16"), 50_000_000)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    size = -(-path.stat().st_size // 32) * 32 + 40 * 10**9
    os.truncate(path, size)
    with cProfile.Profile() as profile:
        (file,) = verify_model(path, "model")
    assert file.metadata["tokenizer.ggml.tokens"] == range(150_000)
    calls = [entry for entry in profile.getstats() if not isinstance(entry.code, str)]
    assert sum(entry.callcount for entry in calls) < 50_000, "a Python call for each token"
    with path.open("rb") as handle:
        read_gguf(path, handle, size)
        assert handle.tell() <= file.data_start + 2**20, "the weights were read"
    os.truncate(path, size - 1)
    with pytest.raises(ModelError, match=f"need {size:,}"):
        verify_model(path, "model")
    path.unlink()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda s: s[1].unlink(), r"00002-of-00003\.gguf is missing"),
        (lambda s: os.truncate(s[2], 5000), r"00003-of-00003\.gguf is cut off"),
        (lambda s: s[2].write_bytes(s[1].read_bytes()), r"00003-of-00003\.gguf says .* 2 of 3"),
    ],
)
def test_the_bad_shard_is_named(tmp_path, harm, message):
    shards = write_gguf(tmp_path / "m.gguf", split=2)
    assert [file.path for file in verify_model(shards[2], "model")] == shards
    harm(shards)
    with pytest.raises(ModelError, match=message):
        verify_model(shards[0], "model")


def test_shards_of_two_splits_and_a_renamed_shard_are_refused(tmp_path):
    shards = write_gguf(tmp_path / "m.gguf", split=2)
    write_gguf(tmp_path / "n.gguf", tensors=list("abcde"), split=2)[2].replace(shards[2])
    with pytest.raises(ModelError, match="different splits"):
        verify_model(shards[0], "model")
    with pytest.raises(ModelError, match="must keep names"):
        verify_model(shards[0].rename(tmp_path / "m.gguf"), "model")


@pytest.mark.parametrize(("make", "key"), [(projector_bytes, "mmproj"), (adapter_bytes, "lora")])
def test_the_header_tells_a_projector_or_adapter_from_a_model(tmp_path, make, key):
    (path := tmp_path / "innocent.gguf").write_bytes(make())
    with pytest.raises(ConfigError, match=f"give it as `{key}`"):
        verify_model(path, "model")


def test_a_broken_link_names_its_target(tmp_path):
    (link := tmp_path / "m.gguf").symlink_to("../blobs/abc")
    with pytest.raises(ModelError, match=r"link to \.\./blobs/abc"):
        verify_file(link)


def test_a_file_too_large_for_a_32_bit_system(tmp_path, monkeypatch):
    os.truncate(path := write_gguf(tmp_path / "m.gguf"), 2**31)
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    with pytest.raises(ConfigError, match="32-bit"):
        verify_file(path)
