"""Gets a model and its engine onto this machine, and sizes them as a replica will."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from serve_app.cluster.planning.engine_plan import sizer_for, unsized
from serve_app.config.model import ModelConfig
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.folder import Report
from serve_app.engine.install.quantize import quantize
from serve_app.engine.options.plan import Plan
from serve_app.engine.sizing.advice import advice
from serve_app.engine.sizing.sizer import Sizer
from serve_app.errors import DoesNotFit, EngineError
from serve_app.store.prepare import PreparedModel, prepare
from serve_app.store.preview import other_quants, preview, preview_folder
from serve_app.store.request import Progress


def fetch(
    config: ModelConfig,
    report: Report,
    *,
    refresh: bool = False,
    runs_here: bool = True,
    progress: Progress = True,
) -> PreparedModel:
    try:
        engine = find_engine(gpu=config.gpus > 0, report=report)
    except EngineError as error:
        if runs_here or not config.gpus:
            raise
        # A head node may have no GPU, and any engine can quantise.
        engine = find_engine(report=report)
        report(f"warning: fetching the model without its GPU engine: {error}")
    convert = partial(quantize, engine)
    return prepare(config, quantize=convert, refresh=refresh, progress=progress, report=report)


def runnable(name: str, config: ModelConfig, report: Report, progress: Progress = True) -> Plan:
    """Fetches the model. Raises DoesNotFit if this machine can't run it."""
    model = fetch(config, report, progress=progress)
    with model.locks:
        sizer = sizer_for(unsized(name, config, find_engine(gpu=config.gpus > 0), model), report)
        plan = sizer.sized(sizer.shape())
        if problem := sizer.problem(plan):
            raise DoesNotFit(f"{problem}. {advice(sizer, plan, other_quants(config))}")
        return plan


@contextmanager
def previewed(name: str, config: ModelConfig, report: Report) -> Iterator[Sizer]:
    """Sizes a model from its headers, whether its weights are here or not."""
    binary = find_engine(gpu=config.gpus > 0, report=report)
    with preview_folder() as folder:
        model = preview(config, folder, report)
        with model.locks:
            yield sizer_for(unsized(name, config, binary, model), report, remember=False)
