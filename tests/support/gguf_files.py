"""Tiny GGUF files."""

import tempfile
from pathlib import Path

import gguf
import numpy as np


def write_gguf(path, seed=0, arch="llama", keys=None, tensors=None, split=0):
    """Written by the gguf library. With `split` tensors to a shard, returns all the shards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=split)
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    random = np.random.default_rng(seed)
    for name in tensors or [f"blk.{n}.attn_q.weight" for n in range(6)]:
        writer.add_tensor(name, random.random((32, 64), dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path) if split else path


def model_bytes(seed=0, **options):
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(Path(folder, "m.gguf"), seed, **options).read_bytes()


def projector_bytes(seed=0):
    return model_bytes(seed, arch="clip")


def adapter_bytes(seed=0, arch="llama"):
    return model_bytes(seed, arch=arch, keys={"general.type": "adapter"})


def shard_bytes(stem, seed=0):
    """Three shards, by name."""
    with tempfile.TemporaryDirectory() as folder:
        paths = write_gguf(Path(folder, f"{stem}.gguf"), seed, split=2)
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
