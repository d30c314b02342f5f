"""Prints the tables of docs/sizing.md: `drover plan` for real models, on machines of four sizes."""

import json
import os
import tempfile
from unittest import mock

from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.cluster.planning import engine_plan
from serve_app.engine.hardware import resources
from tests.support import assets, fake_engine, shapes

GIB = 2**30
SIZES = (8, 16, 24, 80)
BESIDE_A_GPU = 64 * GIB


def cell(file, size, gpus):
    # A stand-in lists a GPU of this size, and the real engine gives the figures.
    server = fake_engine.launcher(file.parent / f"gpu-{size}", gpu_mib=size * 1024)
    variables = {"DROVER_LLAMA_SERVER": str(server), "CUDA_VISIBLE_DEVICES": "0"}
    real = assets.binary()
    with (
        mock.patch.dict(os.environ, variables if gpus else {}),
        mock.patch.object(engine_plan, "estimator", lambda *_: real),
        mock.patch.object(resources, "total_memory", lambda: BESIDE_A_GPU if gpus else size * GIB),
    ):
        words = ["plan", str(file), "--json", "--gpus", str(gpus)]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
    (plan,) = json.loads(done.stdout)["models"].values()
    if not plan["fits"]:
        return "no"
    spilled = plan["placement"]["spilled"]
    on_cpu = f", {spilled / GIB:.0f} GiB on the CPU" if spilled else ""
    return f"{plan['slots']} × {plan['context'] // 1024}k{on_cpu}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        files = {name: shapes.full_size(name, folder) for name in shapes.FULL_SIZE}
        for gpus, memory in ((1, "GPU memory"), (0, "RAM")):
            print(f"\n| {memory} | weights | {' | '.join(f'{size} GB' for size in SIZES)} |")
            print("| --- " * (len(SIZES) + 2) + "|")
            for name, file in files.items():
                cells = " | ".join(cell(file, size, gpus) for size in SIZES)
                print(f"| {name} | {file.stat().st_size / GIB:.1f} GiB | {cells} |", flush=True)


main()
