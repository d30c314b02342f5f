"""Runs llama-quantize, from a managed engine if the given build lacks it."""

from pathlib import Path

from serve_app.config.saving import replacing
from serve_app.engine.build.binary import Binary, tool_env
from serve_app.engine.build.commands import run
from serve_app.engine.hardware.resources import usable_cpus
from serve_app.engine.install.find import chosen_engine
from serve_app.errors import EngineError


def quantize(binary: Binary, source: Path, target: Path, kind: str) -> None:
    """Write `source` as the type `kind`, such as Q8_0. `target` appears only when whole."""
    try:
        binary.tool("llama-quantize")
    except EngineError as lacking:
        try:
            binary = chosen_engine("cpu")
        except EngineError as error:
            raise EngineError(f"{lacking.message}. No managed one can stand in: {error}") from None
    threads = str(max(1, int(usable_cpus())))
    with replacing(target.absolute()) as draft:
        argv = (binary.tool("llama-quantize"), source.absolute(), draft, kind, threads)
        run(argv, f"quantizing {source.name} to {kind}", env=tool_env(binary.env), timeout_s=None)
