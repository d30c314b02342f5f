"""Writes a checkpoint as a GGUF, with a few rows of one tensor in memory at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import gguf
import numpy as np

from serve_app.errors import ModelError
from serve_app.store.convert.checkpoint import FLOAT_TYPES, Floats, StoredTensor, read_tables
from serve_app.store.convert.errors import damaged, quoted, quoted_names, unsupported
from serve_app.store.convert.preflight import CONVERTER_VERSION, spec_for, weight_files
from serve_app.store.convert.segments import SegmentLayer
from serve_app.store.convert.spec import GgufSpec, Metadata, TensorSpec
from serve_app.store.convert.tensor_types import data_size, full_name, tensor_size, tensor_types


def convert(
    folder: Path,
    target: Path,
    *,
    name: str,
    dtype: Literal["F16", "BF16", "F32"] = "F16",
    on_tensor: Callable[[int, int], None] | None = None,
) -> None:
    """Converts the checkpoint in `folder`. A failure leaves no part of a file at `target`."""
    spec = spec_for(folder)
    files = weight_files(folder, [path.name for path in folder.iterdir()])
    stored = _matched(spec, read_tables([folder / file for file in files]))
    rows: Callable[[TensorSpec], Iterator[Floats]] = partial(_rows, stored)
    if spec.separator is not None:
        rows = SegmentLayer(spec.tensors, rows, spec.separator).rows
    kinds = tensor_types(spec.tensors, dtype)
    with _after_header(spec, target, name, dtype) as file:
        # gguf's own tensor writer needs whole tensors in memory, and hides a full disk's errno.
        for done, (tensor, kind) in enumerate(zip(spec.tensors, kinds, strict=True), 1):
            file.writelines(_encoded(tensor, block, kind) for block in rows(tensor))
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            if on_tensor:
                on_tensor(done, len(kinds))


def write_header_only(folder: Path, target: Path, *, name: str, kind: str) -> None:
    """Writes the header of a conversion to `kind`, and a hole for the tensors. Reads no weights."""
    spec = spec_for(folder)
    with _after_header(spec, target, name, kind) as file:
        file.truncate(file.tell() + data_size(spec.tensors, kind))


@contextmanager
def _after_header(spec: GgufSpec, target: Path, name: str, kind: str) -> Iterator[BinaryIO]:
    """The target, written up to its tensor data. A failure removes it."""
    file_type = "ALL_F32" if kind == "F32" else f"MOSTLY_{full_name(kind)}"
    general: Metadata = {
        "general.type": "model",
        "general.name": _safe_name(name),
        "general.file_type": int(gguf.LlamaFileType[file_type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "drover.converter_version": CONVERTER_VERSION,
    }
    writer = gguf.GGUFWriter(target, spec.architecture)
    for key, value in (general | spec.metadata).items():
        if type(value) is int:  # gguf would infer a signed type, which llama.cpp refuses.
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor, stored_as in zip(spec.tensors, tensor_types(spec.tensors, kind), strict=True):
        size, ggml_type = tensor_size(tensor, stored_as), gguf.GGMLQuantizationType[stored_as]
        writer.add_tensor_info(tensor.name, tensor.shape, FLOAT_TYPES["F32"], size, ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        (file,) = writer.fout or []
        writer.write_padding(file, file.tell())
        yield file
        writer.close()
    except BaseException:
        with suppress(OSError):
            writer.close()
        target.unlink(missing_ok=True)
        raise


def _matched(spec: GgufSpec, table: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The checkpoint's tensors by the spec's names. Raises unless they match it exactly."""
    stored = {_usual_name(name, spec.prefix): found for name, found in table.items()}
    wanted = {tensor.source: tensor for tensor in spec.tensors if tensor.source}
    others = stored.keys() - wanted.keys() - spec.tied.keys()
    if unknown := [n for n in others if not re.fullmatch(spec.unused, n)]:
        raise unsupported(f"it has tensors that Drover cannot place: {quoted_names(unknown)}")
    if missing := wanted.keys() - stored.keys():
        raise unsupported(f"it lacks tensors that config.json calls for: {quoted_names(missing)}")
    for name, tensor in wanted.items():
        found = stored[name]
        if found.dtype not in FLOAT_TYPES:
            raise unsupported(f"{name} is stored as {quoted(found.dtype)}, not F32, F16 or BF16")
        if found.shape != tensor.shape:
            raise unsupported(
                f"{name} has the shape {found.shape}, but config.json calls for {tensor.shape}"
            )
    for copy, original in spec.tied.items():
        if copy in stored and not stored[copy].equals(stored[original]):
            raise unsupported(f"config.json ties {copy} to {original}, but they differ")
    return stored


def _usual_name(name: str, prefix: str) -> str:
    name = name.removeprefix(prefix)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _rows(stored: dict[str, StoredTensor], tensor: TensorSpec) -> Iterator[Floats]:
    source, head = stored[tensor.source], tensor.rotary_head
    for block in source.blocks(head or 1):
        if not np.isfinite(block).all():
            raise damaged(source.path.name, f"holds NaN or infinity in {tensor.source}")
        if head:
            # transformers rotates row i of a head with row i + head / 2; llama.cpp, neighbours.
            halves = block.reshape(-1, 2, head // 2, block.shape[1])
            block = halves.swapaxes(1, 2).reshape(block.shape)
        yield block


def _encoded(tensor: TensorSpec, block: Floats, kind: str) -> bytes:
    if kind == "F16" and np.abs(block).max() > np.finfo(np.float16).max:
        raise ModelError(
            f"cannot convert this model to F16: {tensor.source} holds numbers too large for it. "
            "End the source with :BF16, or use llama.cpp's convert_hf_to_gguf.py.",
            code="unsupported_model",
        )
    return gguf.quantize(block, gguf.GGMLQuantizationType[kind]).tobytes()


def _safe_name(name: str) -> str:
    """llama.cpp changes the tokenizer of any model with one of these inside its name."""
    name = re.sub(r"(?i)(phi(?=-?3)|modern(?=-bert))-?", r"\1 ", name)
    return name.encode(errors="replace").decode()
