"""GGUFs shaped like the models that people run, for the real engine.

`path` gives a narrow model with random weights, for which the engine allocates and caches as it
does for the real one. `full_size` gives a real model's header with no weights, for sizing only.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType as Type

from serve_app.config.home import drover_home
from tests.support import assets

_VERSION = 1  # Raise it whenever the files change, since they are kept between runs.
# Qwen3.5 4B's recurrent layers.
_STATE, _KEY_HEADS, _VALUE_HEADS, _KERNEL = 128, 16, 32, 4


@dataclass(frozen=True)
class Shape:
    architecture: str
    trained: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int = 128
    width: int = 64
    feed_forward: int = 128
    vocabulary: int = 49_152
    window: int = 0
    experts: int = 0
    tied: bool = False
    """Whether the embeddings are also the output layer."""


FULL_SIZE = {
    "Qwen3-4B": Shape("qwen3", 262_144, 36, 32, 8, 128, 2560, 9728, 151_936, tied=True),
    "Qwen3-8B": Shape("qwen3", 40_960, 36, 32, 8, 128, 4096, 12_288, 151_936),
    "Qwen3-14B": Shape("qwen3", 40_960, 40, 40, 8, 128, 5120, 17_408, 151_936),
    "Gemma-3-12B": Shape(
        "gemma3", 131_072, 48, 16, 8, 256, 3840, 15_360, 262_208, window=1024, tied=True
    ),
    "Gemma-3-27B": Shape(
        "gemma3", 131_072, 62, 32, 16, 128, 5376, 21_504, 262_208, window=1024, tied=True
    ),
    "Qwen3-30B-A3B": Shape("qwen3moe", 262_144, 48, 32, 4, 128, 2048, 768, 151_936, experts=128),
    "Llama-3.3-70B": Shape("llama", 131_072, 80, 64, 8, 128, 8192, 28_672, 128_256),
}
"""Qwen3 4B and 30B-A3B are the Instruct-2507 releases, which were trained for longer contexts."""

_NARROW = {"width": 64, "feed_forward": 128, "vocabulary": 49_152, "tied": False}
SHAPES = {
    "dense": replace(FULL_SIZE["Qwen3-4B"], **_NARROW),
    "sliding": replace(FULL_SIZE["Gemma-3-27B"], **_NARROW),
    "hybrid": Shape("qwen35", 262_144, layers=8, heads=4, kv_heads=2, head_size=64),
    "experts": replace(FULL_SIZE["Qwen3-30B-A3B"], **_NARROW),
    "vision": Shape("llama", 32_768, layers=4, heads=4, kv_heads=2, head_size=64),
}


def path(name):
    """The model of one of SHAPES, in a folder of its own. It answers with random words."""
    if name == "vision":
        projector()
    shape = SHAPES[name]

    def write(target):
        tensors = _random(_tensors(shape))
        tokenizer = _tokenizer()
        # Only whole words can win, so a reply never ends early and is read back as it was written.
        words = [bool(re.fullmatch("Ġ[a-z]+", t)) for t in tokenizer["tokenizer.ggml.tokens"]]
        tensors["output.weight"] *= np.array(words, np.float16)[:, None] * 8
        _write(target, shape.architecture, _metadata(name, shape) | tokenizer, tensors)

    return _once(f"{name}/{name}-F16.gguf", write)


def projector():
    """The vision model's projector. It is of Pixtral's kind, so a larger image is more tokens."""
    width, inner, patch = 64, 128, 16
    metadata = {
        "general.type": "mmproj",
        "clip.projector_type": "pixtral",
        "clip.has_vision_encoder": True,
        "clip.use_silu": True,
        "clip.vision.image_size": 1024,
        "clip.vision.patch_size": patch,
        "clip.vision.embedding_length": width,
        "clip.vision.feed_forward_length": inner,
        "clip.vision.projection_dim": width,
        "clip.vision.block_count": 1,
        "clip.vision.attention.head_count": 1,
        "clip.vision.attention.layer_norm_epsilon": 1e-5,
        "clip.vision.image_mean": [0.5] * 3,
        "clip.vision.image_std": [0.5] * 3,
    }
    sizes = {
        "v.patch_embd.weight": (width, 3, patch, patch),
        "v.token_embd.img_break": (width,),
        **{f"v.{norm}.weight": (width,) for norm in ("pre_ln", "blk.0.ln1", "blk.0.ln2")},
        **{f"v.blk.0.attn_{part}.weight": (width, width) for part in ("q", "k", "v", "out")},
        "v.blk.0.ffn_gate.weight": (inner, width),
        "v.blk.0.ffn_up.weight": (inner, width),
        "v.blk.0.ffn_down.weight": (width, inner),
        "mm.1.weight": (width, width),
        "mm.2.weight": (width, width),
    }
    return _once("vision/mmproj-F16.gguf", lambda to: _write(to, "clip", metadata, _random(sizes)))


def lora():
    """An adapter for the dense model, of about 20 MiB, so that it shows in a memory estimate."""
    shape, rank, sizes = SHAPES["dense"], 32, {}
    for name, size in _tensors(shape).items():
        if re.search(r"attn_(q|output)\.", name):
            sizes |= {f"{name}.lora_a": (rank, size[1]), f"{name}.lora_b": (size[0], rank)}
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 32.0}
    return _once(
        "lora/lora-F16.gguf", lambda to: _write(to, shape.architecture, metadata, _random(sizes))
    )


def mtp(whole=False, width=64):
    """An MTP head for the hybrid model. If `whole`, the file also holds the model."""
    shape = replace(SHAPES["hybrid"], width=width)
    sizes = {n: s for n, s in _tensors(shape).items() if whole or not n.startswith("blk.")}
    norms = (*_norms(shape), "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    parts = _attention(shape) | _feed_forward(shape) | dict.fromkeys(norms, (width,))
    parts["nextn.eh_proj"] = (width, 2 * width)
    sizes |= {f"blk.{shape.layers}.{part}.weight": size for part, size in parts.items()}
    keys = {"qwen35.block_count": shape.layers + 1, "qwen35.nextn_predict_layers": 1}

    def write(target):
        metadata = _metadata("mtp", shape) | _tokenizer() | keys
        _write(target, shape.architecture, metadata, _random(sizes))

    return _once(f"mtp/{'whole' if whole else 'head'}-{width}-F16.gguf", write)


def dflash():
    """A DFlash head for the vision model's text layers."""
    shape = replace(SHAPES["vision"], architecture="dflash", layers=2, tied=True)
    sizes = _tensors(shape) | {
        "fc.weight": (shape.width, 2 * shape.width),
        "enc.output_norm.weight": (shape.width,),
    }
    del sizes["token_embd.weight"]

    def write(target):
        keys = {"dflash.target_layers": [1, 2], "dflash.block_size": 4}
        metadata = _metadata("dflash", shape) | _tokenizer() | keys
        _write(target, "dflash", metadata | {"tokenizer.ggml.mask_token_id": 3}, _random(sizes))

    return _once("dflash/head-F16.gguf", write)


def full_size(name, folder):
    """One of FULL_SIZE at Q4_K_M. Its weights are a hole in the file, which takes no disk."""
    shape, target = FULL_SIZE[name], Path(folder) / f"{name}-Q4_K_M.gguf"
    metadata = _metadata(name, shape) | {
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M),
        "tokenizer.ggml.model": "none",
    }
    writer, total = _writer(target, shape.architecture, metadata), 0
    for tensor, size in _tensors(shape).items():
        kind = _q4_k_m_type(shape, tensor, size)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        length = math.prod(size) // block * block_bytes
        writer.add_tensor_info(tensor, size, np.dtype(np.float32), length, kind)
        total += writer.ggml_pad(length, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with target.open("r+b") as file:
        file.truncate(writer.ggml_pad(target.stat().st_size, writer.data_alignment) + total)
    return target


def _q4_k_m_type(shape, name, size):
    """Q4_K_M spends more bits on the output, and on two tensors in half of the layers."""
    if len(size) == 1 or "ffn_gate_inp" in name:
        return Type.F32
    if name == ("token_embd.weight" if shape.tied else "output.weight"):
        return Type.Q6_K
    if match := re.match(r"blk\.(\d+)\.(attn_v|ffn_down)", name):
        layer, first, last = int(match[1]), shape.layers // 8, 7 * shape.layers // 8
        if not first <= layer < last or (layer - first) % 3 == 2:
            return Type.Q6_K
    return Type.Q4_K


def _metadata(name, shape):
    keys = {
        "vocab_size": shape.vocabulary,
        "context_length": shape.trained,
        "block_count": shape.layers,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if shape.window:
        keys["attention.sliding_window"] = shape.window
    if shape.experts:
        keys["expert_count"], keys["expert_used_count"] = shape.experts, 8
        keys["expert_feed_forward_length"] = shape.feed_forward
    if shape.architecture == "qwen35":
        keys |= {
            "full_attention_interval": 4,
            "rope.dimension_count": shape.head_size,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": _KERNEL,
            "ssm.state_size": _STATE,
            "ssm.group_count": _KEY_HEADS,
            "ssm.time_step_rank": _VALUE_HEADS,
            "ssm.inner_size": _VALUE_HEADS * _STATE,
        }
    general = {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_F16),
    }
    return general | {f"{shape.architecture}.{key}": value for key, value in keys.items()}


def _tensors(shape):
    """Each tensor's size by its name, in numpy's order."""
    sizes = {"token_embd": (shape.vocabulary, shape.width), "output_norm": (shape.width,)}
    if not shape.tied:
        sizes["output"] = sizes["token_embd"]
    for layer in range(shape.layers):
        recurrent = shape.architecture == "qwen35" and layer % 4 != 3
        parts = (_recurrent if recurrent else _attention)(shape) | _feed_forward(shape)
        parts |= dict.fromkeys(_norms(shape), (shape.width,))
        sizes |= {f"blk.{layer}.{part}": size for part, size in parts.items()}
    return {n if n.endswith((".bias", ".ssm_a")) else f"{n}.weight": s for n, s in sizes.items()}


def _norms(shape):
    return {
        "gemma3": ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"),
        "qwen35": ("attn_norm", "post_attention_norm"),
    }.get(shape.architecture, ("attn_norm", "ffn_norm"))


def _attention(shape):
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    gates = queries if shape.architecture == "qwen35" else 0
    norms = () if shape.architecture == "llama" else ("attn_q_norm", "attn_k_norm")
    return {
        "attn_q": (queries + gates, shape.width),
        "attn_k": (keys, shape.width),
        "attn_v": (keys, shape.width),
        "attn_output": (shape.width, queries),
        **dict.fromkeys(norms, (shape.head_size,)),
    }


def _recurrent(shape):
    values = _VALUE_HEADS * _STATE
    mixed = 2 * _KEY_HEADS * _STATE + values
    return {
        "attn_qkv": (mixed, shape.width),
        "attn_gate": (values, shape.width),
        "ssm_conv1d": (mixed, _KERNEL),
        "ssm_dt.bias": (_VALUE_HEADS,),
        "ssm_a": (_VALUE_HEADS,),
        "ssm_alpha": (_VALUE_HEADS, shape.width),
        "ssm_beta": (_VALUE_HEADS, shape.width),
        "ssm_norm": (_STATE,),
        "ssm_out": (shape.width, values),
    }


def _feed_forward(shape):
    up = (shape.feed_forward, shape.width)
    parts = {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]}
    if not shape.experts:
        return parts
    experts = {f"{name}_exps": (shape.experts, *size) for name, size in parts.items()}
    return experts | {"ffn_gate_inp": (shape.experts, shape.width)}


def _random(sizes):
    generator = np.random.default_rng(0)

    def weights(name, size):
        if name.endswith("ssm_a"):  # A decay rate. Above zero, the state would grow without end.
            return np.full(size, -0.01, np.float32)
        if len(size) == 1:
            return np.ones(size, np.float32)
        values = generator.random(size, np.float32) - 0.5
        values *= math.sqrt(12 / size[-1])  # Keeps each layer's output about as large as its input.
        return values if "ssm_conv1d" in name else values.astype(np.float16)

    return {name: weights(name, size) for name, size in sizes.items()}


@cache
def _tokenizer():
    fields = gguf.GGUFReader(assets.gguf(assets.CHAT)).fields
    return {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")}


def _writer(target, architecture, metadata):
    writer = gguf.GGUFWriter(target, architecture)
    for key, value in metadata.items():
        if type(value) is int:  # gguf would infer a signed type, which llama.cpp refuses.
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return writer


def _write(target, architecture, metadata, tensors):
    writer = _writer(target, architecture, metadata)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _once(name, write):
    root = drover_home() / "test-shapes" / f"v{_VERSION}"
    target = root / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "lock"):
            if not target.exists():
                write(root / "partial")
                (root / "partial").rename(target)
    return target
