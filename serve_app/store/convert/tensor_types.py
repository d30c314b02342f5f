"""The type and size of each tensor in a converted file.

The converter itself writes F16, BF16 and F32. For other types this predicts what llama-quantize
will choose, from its main rules.
"""

import math
import re
from collections.abc import Sequence

import gguf

from serve_app.store.convert.spec import TensorSpec

_NEVER_QUANTISED = ("position_embd.weight", "token_types.weight")
# The mixes that give more bits to attn_v, attn_output and ffn_down in every layer.
_RAISED = {
    "Q2_K": ("Q3_K", "Q3_K", "Q3_K"),
    "Q3_K_M": ("Q4_K", "Q4_K", "Q4_K"),
    "Q3_K_L": ("Q5_K", "Q5_K", "Q5_K"),
    "IQ3_M": ("Q4_K", "Q4_K", "IQ3_S"),
}
# For rows that are not a whole number of 256-value blocks.
_SMALL_BLOCKS = {
    "Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ3_S": "IQ4_NL", "IQ4_XS": "IQ4_NL",
    "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0",
}  # fmt: skip


def full_name(kind: str) -> str:
    """llama-quantize takes Q4_K, for example, to mean Q4_K_M."""
    return f"{kind}_M" if kind in ("Q3_K", "Q4_K", "Q5_K") else kind


def tensor_types(tensors: Sequence[TensorSpec], kind: str) -> list[str]:
    """The ggml type of each tensor in a file of the type `kind`."""
    if kind in ("F16", "BF16", "F32"):
        return ["F32" if t.exact or len(t.shape) == 1 else kind for t in tensors]
    names = {tensor.name for tensor in tensors}
    output = "output.weight" if "output.weight" in names else "token_embd.weight"
    layers = sum(name.endswith(".ffn_down.weight") for name in names)

    def type_of(tensor: TensorSpec, unquantised: str) -> str:
        if math.prod(tensor.shape[:-1]) == 1 or tensor.name in _NEVER_QUANTISED:
            return unquantised
        best = _mixed(tensor.name, full_name(kind), layers)
        if tensor.name == output and kind != "Q8_0":
            best = "Q6_K"
        choices = (best, _SMALL_BLOCKS.get(best, best), "F16")
        return next(c for c in choices if tensor.shape[-1] % _block(c)[0] == 0)

    return list(map(type_of, tensors, tensor_types(tensors, "F16")))


def tensor_size(tensor: TensorSpec, ggml_type: str) -> int:
    values, size = _block(ggml_type)
    return math.prod(tensor.shape) // values * size


def data_size(tensors: Sequence[TensorSpec], kind: str) -> int:
    """The bytes that follow the header, padding included."""
    sizes = map(tensor_size, tensors, tensor_types(tensors, kind))
    return sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes)


def _mixed(name: str, kind: str, layers: int) -> str:
    parts = ("attn_v", "attn_output", "ffn_down")
    if match := re.fullmatch(rf"blk\.(\d+)\.({'|'.join(parts)})\.weight", name):
        layer, part = int(match[1]), match[2]
        if kind in _RAISED:
            return _RAISED[kind][parts.index(part)]
        # The first and last eighth of the layers, and every third one between.
        favoured = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        if kind in ("Q4_K_M", "Q5_K_M") and part != "attn_output" and favoured:
            return "Q6_K"
    return "IQ3_S" if kind == "IQ3_M" else re.sub(r"(?<=_K)_[SML]$", "", kind)


def _block(ggml_type: str) -> tuple[int, int]:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]
