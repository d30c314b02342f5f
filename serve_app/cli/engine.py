"""`drover engine`"""

import typer

from serve_app.cli.output import results, say
from serve_app.engine.hardware.gpus import find_gpus
from serve_app.engine.install.find import override
from serve_app.engine.install.sources import Use, gpu_use
from serve_app.engine.install.upgrade import upgrade as upgrade_engine
from serve_app.errors import EngineError

app = typer.Typer(help="Manage this node's llama.cpp.", no_args_is_help=True)


@app.command()
def upgrade() -> None:
    """Install a newer llama.cpp beside the one in use, for replicas that start from now on."""
    if instead := override():
        raise EngineError(
            f"this node's engine comes from {instead}, which overrides the managed ones; "
            "replace that engine, or stop using it and run this again"
        )
    uses: dict[Use, str] = {"cpu": "engine"}
    if any(not gpu.obstacle for gpu in find_gpus()):
        uses.setdefault(gpu_use(), "GPU engine")
    faults = []
    for use, label in uses.items():
        try:
            old, new = upgrade_engine(use, say)
        except EngineError as error:
            faults.append(f"{label}: {error}")
            continue
        if new:
            results.print(f"{label}: new replicas use {new.binary.build} in place of {old.build}")
            results.print(f"To go back, stop them and delete {new.folder}")
        else:
            results.print(f"{label}: found no build newer than {old.build}")
    if faults:
        raise EngineError("\n".join(faults))
