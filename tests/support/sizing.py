"""Plans as a replica makes them, on a node of any size."""

from unittest import mock

from serve_app.cluster.planning.engine_plan import sized, sizer_for, unsized
from serve_app.cluster.scaling.memory import settled
from serve_app.config.model import ModelConfig
from serve_app.engine.hardware import resources
from serve_app.store.prepare import prepare

MIB, GIB = 2**20, 2**30


def sizer(binary, source, memory=64 * GIB, **args):
    config = ModelConfig.parse({"source": str(source)} | args)
    model = prepare(config, quantize=None)
    with mock.patch.object(resources, "total_memory", return_value=memory):
        return sizer_for(unsized("m", config, binary, model), print, remember=False)


def planned(binary, source, memory=64 * GIB, pins=None, **args):
    """The plan of a replica that is alone on its node."""
    plan = sized(sizer(binary, source, memory, **args), pins)
    with mock.patch.object(resources, "total_memory", return_value=memory):
        return settled(plan, [])[0]
