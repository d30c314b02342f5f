"""The commands that need no cluster, on the real engine and model."""

import os
import subprocess

from tests.support import assets
from tests.support.cluster import BIN, ROOT


def drover(*words, **env):
    return subprocess.run(
        [BIN / "drover", *words], cwd=ROOT, env=os.environ | env, capture_output=True, text=True
    )


def test_pull_prints_the_path_last(chat_gguf):
    for target in (assets.CHAT, "configs/default.yaml"):
        done = drover("pull", target, DROVER_OFFLINE="1")
        assert (done.returncode, done.stdout) == (0, f"{chat_gguf}\n")


def test_doctor_describes_the_engine_and_warns_of_unused_vector_units(each_engine):
    from serve_app.engine.build.binary import vector_warning

    done = drover("doctor", DROVER_LLAMA_SERVER=str(each_engine.path))
    assert done.returncode == 0 and each_engine.build in done.stdout
    for row in ("CPU features", "GPUs", "cores", "CPU quota", "memory", "Hub cache"):
        assert f"\n{row}" in done.stdout
    assert ("warning:" in done.stderr) == bool(vector_warning(each_engine))


def test_doctor_fails_without_an_engine():
    done = drover("doctor", DROVER_LLAMA_SERVER="/no/such/llama-server")
    assert done.returncode == 1 and "/no/such/llama-server" in done.stdout


def test_store_lists_conversions_and_a_dry_run_keeps_them(chat_gguf):
    assert "converted" in drover("store", "list").stdout
    done = drover("store", "prune", "--unused-days", "0", "--dry-run")
    assert "would be removed" in done.stdout and chat_gguf.exists()
