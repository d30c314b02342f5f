"""Gets a model and its engine onto this machine, with progress."""

from functools import partial

from serve_app.cli.output import say
from serve_app.config.model import ModelConfig
from serve_app.engine.binary import quantize
from serve_app.engine.find import find_engine
from serve_app.store.prepare import PreparedModel, prepare


def fetch(config: ModelConfig, *, refresh: bool) -> PreparedModel:
    engine = find_engine(gpu=config.gpus > 0, report=say)
    return prepare(
        config, quantize=partial(quantize, engine), refresh=refresh, progress=True, report=say
    )
