"""Serves `chat` and `embed` to two keys, without Ray, until its input closes. It prints its URL.

It also runs on earlier commits, so it uses only the test helpers that they have.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from tests.support import assets
from tests.support.cluster import KEY
from tests.support.local_api import EngineBackend, serving

with (
    tempfile.TemporaryDirectory() as folder,
    contextlib.closing(EngineBackend(assets.binary())) as backend,
):
    keys, threads = Path(folder, "keys.yaml"), f"--threads {os.cpu_count()}"
    keys.write_text(f"keys: [{{name: heavy, key: {KEY}}}, {{name: other, key: other}}]")
    backend.add("chat", assets.gguf(assets.CHAT), context=8192, engine_args=threads)
    backend.add("embed", assets.gguf(assets.EMBED), "embed", engine_args=threads)
    with serving(backend, api_keys_file=str(keys)) as api:
        print(api.url, flush=True)
        sys.stdin.read()
