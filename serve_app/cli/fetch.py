"""Gets a model and its engine onto this machine, with progress."""

from functools import partial

from serve_app.cli.output import say, warn
from serve_app.config.model import ModelConfig
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.quantize import quantize
from serve_app.errors import EngineError
from serve_app.store.prepare import PreparedModel, prepare


def fetch(config: ModelConfig, *, refresh: bool, runs_here: bool = True) -> PreparedModel:
    try:
        engine = find_engine(gpu=config.gpus > 0, report=say)
    except EngineError as error:
        if runs_here or not config.gpus:
            raise
        # A head node may have no GPU, and any engine can quantise.
        engine = find_engine(report=say)
        warn(f"fetching the model without its GPU engine: {error}")
    return prepare(
        config, quantize=partial(quantize, engine), refresh=refresh, progress=True, report=say
    )
