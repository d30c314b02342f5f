"""A computed first layer that gives a cross-encoder the token types that llama.cpp leaves out.

BERT adds one vector to the query's tokens and another to the document's. llama.cpp adds the first
to all of them, which ruins the scores. So the GGUF gets one more ordinary BERT layer, in front:

1. The embeddings give up their three least used directions. Three coordinates then follow from
   the others, and carry signals instead: the position, a flag on [SEP], and a large constant
   that holds the layer norm's divisor still, so that the first two norms change nothing.
2. One attention head gives the token at i the score `(i - 1/2) * flag - j` for the token at j.
   [CLS] scores 0, and only a [SEP] before i scores more. Whoever attends to a [SEP] receives
   the difference between the two type vectors.
3. The feed-forward part restores the three coordinates, and the layer ends with the model's own
   embedding norm.

The signals have a coordinate each, read by rows with one entry, so they survive quantisation.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from serve_app.store.convert.checkpoint import Floats
from serve_app.store.convert.errors import unsupported
from serve_app.store.convert.spec import TensorSpec

Doubles = NDArray[np.float64]

_WORDS, _POSITIONS, _TYPES = "token_embd.weight", "position_embd.weight", "token_types.weight"
_CONSTANT = 4096.0
_STEP = 1 / 32  # The signal per position: above 8-bit noise, far below the constant.
_LAST_POSITION = 511
_QUERY_GAIN, _KEY_GAIN = 8, 14  # As sharp as can be with every score inside F16's range.
_MOST_LOST = 0.005  # The share of the embeddings' energy that the signals may displace.


class SegmentLayer:
    def __init__(
        self,
        tensors: list[TensorSpec],
        read: Callable[[TensorSpec], Iterator[Floats]],
        separator: int,
    ) -> None:
        self._read, self._separator = read, separator
        tables = {tensor.name: tensor for tensor in tensors}
        self._types = np.concatenate(list(read(tables[_TYPES])))
        self._width = self._types.shape[1]
        self._spare = self._least_used([tables[name] for name in (_WORDS, _POSITIONS, _TYPES)])
        self._axes = _signal_axes(self._spare)
        self._position, self._constant, self._flag = self._axes
        self._content = np.setdiff1d(np.arange(self._width), self._axes)

    def rows(self, tensor: TensorSpec) -> Iterator[Floats]:
        """The values of any tensor in the model, whether changed, computed or left alone."""
        if tensor.name in (_WORDS, _POSITIONS):
            yield from self._table(tensor)
        elif tensor.name == _TYPES:
            # All rows alike, so that an engine that does set token types adds nothing twice.
            row = self._packed(self._types[:1])
            row[:, self._constant] = _CONSTANT
            yield row.repeat(len(self._types), axis=0)
        elif tensor.source:
            yield from self._read(tensor)
        else:
            yield self._computed(tensor)

    def _least_used(self, tables: list[TensorSpec]) -> Doubles:
        moments = np.zeros((self._width, self._width))
        for table in tables:
            for block in self._read(table):
                centred = block - block.mean(axis=1, keepdims=True)
                moments += centred.T @ centred / table.shape[0]
        energy = np.trace(moments)
        # The all-ones direction is empty too, but every layer norm takes that one for itself.
        values, directions = np.linalg.eigh(moments + energy / self._width)
        if values[:3].sum() > _MOST_LOST * energy:
            raise unsupported("its embeddings leave no room for the token types llama.cpp lacks")
        return np.asarray(directions[:, :3], np.float64)

    def _table(self, tensor: TensorSpec) -> Iterator[Floats]:
        start = 0
        for block in self._read(tensor):
            numbers = np.arange(start, start + len(block))
            signals = np.zeros_like(block)
            if tensor.name == _WORDS:
                signals[:, self._flag] = numbers == self._separator
            else:
                signals[:, self._position] = np.minimum(numbers, _LAST_POSITION) * _STEP
            yield self._packed(block, signals)
            start += len(block)

    def _packed(self, rows: Floats, signals: Floats | None = None) -> Floats:
        """Rows with signals in place of three coordinates, shifted to sum to zero."""
        packed = rows - rows @ self._spare @ self._spare.T
        packed[:, self._axes] = 0 if signals is None else signals[:, self._axes]
        packed[:, self._content] -= packed.sum(axis=1, keepdims=True) / len(self._content)
        return packed.astype(np.float32)

    def _computed(self, tensor: TensorSpec) -> Floats:
        values = np.zeros(tensor.shape, np.float32)
        position, flag, content, width = self._position, self._flag, self._content, self._width
        divisor = _CONSTANT * (width - 1) ** 0.5 / width
        match tensor.name.removeprefix("blk.0."):
            case "token_embd_norm.weight":
                values[[*content, position, flag]] = divisor
            case "token_embd_norm.bias":
                values[[*content, position, flag]] = _CONSTANT / width
            case "attn_q.weight":
                values[0, position] = _QUERY_GAIN / _STEP
            case "attn_q.bias":
                values[:2] = -_QUERY_GAIN / 2, -_QUERY_GAIN
            case "attn_k.weight":
                values[0, flag], values[1, position] = _KEY_GAIN, _KEY_GAIN / _STEP
            case "attn_v.weight":
                values[0, flag] = 1
            case "attn_output.weight":
                values[:, 0] = self._packed(self._types[1:2] - self._types[:1])[0]
            case "attn_output.bias":
                values[self._constant] = _CONSTANT
            case "attn_output_norm.weight":
                values[content] = divisor
            case "attn_output_norm.bias":
                values[content] = _CONSTANT / width
            # gelu(x) - gelu(-x) is x, so each pair of units passes one linear function through.
            case "ffn_up.weight":
                restore = -np.linalg.solve(self._spare[self._axes].T, self._spare[content].T)
                values[:3, content], values[-3:, content] = restore, -restore
            case "ffn_down.weight":
                values[self._axes, :3], values[self._axes, -3:] = np.eye(3), -np.eye(3)
        return values


def _signal_axes(spare: Doubles) -> list[int]:
    """Three coordinates that the rest determine well, too far apart to share a quantised block."""
    axes = []
    for third in np.array_split(np.arange(len(spare)), 3):
        axis = int(third[np.linalg.norm(spare[third], axis=1).argmax()])
        taken = spare[axis] / np.linalg.norm(spare[axis])
        spare = spare - np.outer(spare @ taken, taken)
        axes.append(axis)
    return axes
