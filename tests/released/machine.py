"""A machine on which the first release has run: a copy of `v1/`, and nothing else."""

import io
import os
import platform
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from serve_app.cli.main import main
from tests.support.installs import isolate

V1 = Path(__file__).parent / "v1"
# The store knows a local source by its absolute path. This one is the same on every machine.
HERE = "/proc/self/cwd"
# It knows a version by its files' times, which git does not keep.
WRITTEN_NS = 1_700_000_000 * 10**9


def enter(folder, monkeypatch):
    """Work in this folder, offline, with every cache inside it."""
    for name in list(os.environ):
        prefixes = ("DROVER_", "HF_", "HUGGING", "LLAMA_", "AWS_", "ENABLE_TOOLS")
        if name.startswith(prefixes) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    isolate(monkeypatch, folder / "home")
    monkeypatch.setenv("HF_HOME", str(folder))
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    monkeypatch.chdir(folder)
    # Engines are filed by platform. These are shell scripts, which run on any.
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


def copy_v1(folder):
    shutil.copytree(V1, folder, symlinks=True)
    set_times(folder)
    # Saved prompt caches expire, and each user has a folder of their own.
    saved = (folder / "kv/drover-kv-1-0").rename(folder / f"kv/drover-kv-1-{os.getuid()}")
    saved.chmod(0o700)
    for path in saved.iterdir():
        path.touch()


def set_times(folder):
    for path in folder.rglob("*"):
        os.utime(path, ns=(WRITTEN_NS, WRITTEN_NS))


def files_in(*folders):
    """Differs once a file is added, removed, replaced or written to."""
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}


def drover(*arguments, status=0):
    """Runs a command in this process, and returns its standard output."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["drover", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    assert ended.value.code == status, out.getvalue() + err.getvalue()
    return out.getvalue()
