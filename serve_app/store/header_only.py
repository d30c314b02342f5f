"""Copies a remote GGUF's header into a sparse file of the original's size."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path

from serve_app.config.units import human
from serve_app.errors import ModelError
from serve_app.store.gguf_file import MAGIC, Malformed, Truncated, read_gguf

_FIRST_PIECE = 2**20
_LONGEST_HEADER = 2**27


def copy_header(read: Callable[[int, int], bytes], size: int | None, target: Path) -> None:
    """`read(start, end)` fetches a range. A bad file stays bad, so that verifying it says why."""
    data, limit = b"", _LONGEST_HEADER if size is None else min(size, _LONGEST_HEADER)
    while len(data) < limit:
        piece = read(len(data), min(max(_FIRST_PIECE, 2 * len(data)), limit))
        data += piece
        if not piece or not data.startswith(MAGIC):
            break
        try:
            found = read_gguf(target, io.BytesIO(data), len(data))
        except Truncated:
            if len(data) < _LONGEST_HEADER:
                continue
            raise ModelError(
                f"{target.name} is damaged: its header does not end within {human(len(data))}"
            ) from None
        except Malformed:
            break
        data, size = data[: found.data_start], size or found.needed_size
        break
    with target.open("wb") as file:
        file.write(data)
        file.truncate(max(size or 0, len(data)))


def range_headers(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


def take_range(status: int, body: Iterable[bytes], start: int, end: int) -> bytes:
    """The range from an HTTP reply, reading no further even if the server sends the whole file."""
    if status == 206:
        start, end = 0, end - start
    data = bytearray()
    for chunk in body:
        data += chunk
        if len(data) >= end:
            break
    return bytes(data[start:end])
