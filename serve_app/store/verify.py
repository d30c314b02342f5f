"""Checks that a model's files are complete, and explains why the engine could not open them."""

import os
import socket
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from serve_app.errors import ConfigError, ModelError
from serve_app.store.choice import Role, shards
from serve_app.store.gguf_file import MAGIC, GgufFile, Malformed, Truncated, read_gguf

Shards = tuple[GgufFile, ...]

_AGAIN = "copy or download it again"
_KEYS = {"model": "source", "projector": "mmproj", "adapter": "lora"}


def verify_model(path: Path, role: Role) -> Shards:
    """Check a file and, if it is a shard, all the others. Only headers are read."""
    files = tuple(verify_file(path.with_name(name)) for name in shards(path.name))
    _check_split(files)
    first = files[0]
    if not any(file.tensors for file in files):
        raise ModelError(f"{first.path} holds no weights; it may be only a vocabulary")
    kind = _role_of(first)
    if kind != role:
        remedy = f"give it as `{_KEYS[kind]}`" if kind in _KEYS else "name another file"
        raise ConfigError(f"{first.path} is a GGUF {kind} where the {role} is expected; {remedy}")
    return files


def verify_file(path: Path) -> GgufFile:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file")
        if status.st_size > sys.maxsize:
            raise ConfigError(f"{path} is too large for a 32-bit system; use a 64-bit one")
        with path.open("rb", buffering=2**20) as file:  # few round trips on a network mount
            if not (start := file.read(64)).startswith(MAGIC):
                raise ModelError(f"{path} {_not_gguf(start)}")
            found = read_gguf(path, file, status.st_size)
    except OSError as error:
        raise unreadable(path, error) from None
    except Truncated:
        raise ModelError(f"{path} is cut off or damaged inside its header; {_AGAIN}") from None
    except Malformed as error:
        raise ModelError(f"{path} is not a usable GGUF file: {error}; {_AGAIN}") from None
    if found.needed_size > found.size:
        raise ModelError(
            f"{path} is cut off: it has {found.size:,} bytes and its tensors need "
            f"{found.needed_size:,}. If it is still being copied, wait; otherwise {_AGAIN}"
        )
    return found


def unreadable(path: Path, error: OSError) -> ModelError:
    node = f"node {socket.gethostname()}"
    if isinstance(error, PermissionError):
        return ModelError(
            f"user {os.getuid()} has no permission to read {path} on {node}{_owner(path)}; "
            "grant it with chmod or chown, or run as the owner"
        )
    if not isinstance(error, FileNotFoundError):
        return ModelError(f"cannot read {path} on {node}: {error.strerror}")
    if os.path.islink(path):  # noqa: PTH114 - never raises
        return ModelError(
            f"{path} is a link to {path.readlink()}, which does not exist on {node}; "
            "mount or copy the link's target too"
        )
    if len(shards(path.name)) > 1 and path.parent.is_dir():
        return ModelError(f"shard {path} is missing on {node}; every shard must be in that folder")
    return ModelError(
        f"{path} does not exist on {node}. Check the path; every node that may run this model "
        "needs it at the same place, so mount it there or set `node_labels`"
    )


def _owner(path: Path) -> str:
    """The owner and mode of the deepest visible part of the path, which is what denies access."""
    for part in (path, *path.parents):
        try:
            status = part.stat()
        except OSError:
            continue
        return f" ({part} belongs to user {status.st_uid}, mode {stat.filemode(status.st_mode)})"
    return ""


def _not_gguf(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model; run `git lfs pull` in that repository"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, not a model; download from the direct link to the file"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the old GGML format, which llama.cpp no longer reads; get a GGUF file"
    if start[8:10] == b'{"':
        return "is a safetensors file; give its folder as the source to have it converted"
    if MAGIC.startswith(start):
        return f"is {'cut off' if start else 'empty'}; {_AGAIN}"
    return f"is not a GGUF file: it starts with {start[:4]!r}"


def _check_split(files: Sequence[GgufFile]) -> None:
    for index, file in enumerate(files):
        count, number = file.metadata.get("split.count") or 1, file.metadata.get("split.no", 0)
        if not isinstance(count, int) or not isinstance(number, int):
            raise ModelError(f"{file.path} has a garbled shard number; {_AGAIN}")
        if (count, number) != (len(files), index):
            raise ModelError(
                f"{file.path} says that it is shard {number + 1} of {count}, but its name does "
                "not; shards must keep names like model-00001-of-00003.gguf"
            )
    expected = files[0].metadata.get("split.tensors.count")
    names = [tensor.name for file in files for tensor in file.tensors]
    if len(files) > 1 and not len(names) == len(set(names)) == expected:
        raise ModelError(
            f"the shards of {files[0].path} come from different splits: they hold "
            f"{len(set(names))} different tensors, not {expected!s:.20}; copy or download them "
            "all again"
        )


def _role_of(file: GgufFile) -> str:
    if file.metadata.get("general.architecture") == "clip":
        return "projector"
    kind = file.metadata.get("general.type")
    return str(kind) if kind in ("adapter", "imatrix") else "model"
