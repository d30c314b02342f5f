"""The `args` for a source that comes with no YAML. The machine and the other models decide them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any

from serve_app.cluster.planning.fetch import fetch, previewed, runnable
from serve_app.compat.environment.model import name_for
from serve_app.config.model import ModelConfig, Task
from serve_app.config.paths import absolute, redacted
from serve_app.engine.hardware import resources
from serve_app.engine.install.folder import Report
from serve_app.engine.install.gpus import usable_gpus
from serve_app.engine.sizing.context import CONTEXTS
from serve_app.errors import ConfigError
from serve_app.store.preview import task_of
from serve_app.store.request import Progress
from serve_app.store.source import LocalSource, OllamaSource, parse_source

Args = dict[str, Any]


@dataclass(frozen=True)
class Server:
    """What a new model would join."""

    models: Mapping[str, ModelConfig] = field(default_factory=dict)
    cpus: float | None = None
    """What Ray counts on its one node, or None if it has several."""
    gpus: float | None = None
    """None while it is not running."""

    def names(self) -> set[str]:
        return {each for name, model in self.models.items() for each in (name, *model.aliases)}

    def find(self, target: str) -> str | None:
        """The model that has this name, alias or source."""
        for name, model in self.models.items():
            if not {target, target.removesuffix(":latest")}.isdisjoint((name, *model.aliases)):
                return name
        wanted = _parsed(target)
        same = (name for name, model in self.models.items() if _parsed(model.source) == wanted)
        return next(same, None) if wanted else None


def cpus_with_room() -> int:
    """What Ray should count, so that a second model can start beside one that has every core."""
    return max(int(resources.usable_cpus()), resources.performance_cores() + 1)


def plain_args(source: str) -> Args:
    """The settings that hold on any machine."""
    parsed = parse_source(source)
    if isinstance(parsed, LocalSource) and absolute(parsed.path).exists():
        source = str(replace(parsed, path=str(absolute(parsed.path))))
    args: Args = {"source": source, "context": "auto", "aliases": [redacted(source)]}
    if isinstance(parsed, OllamaSource):
        # The name that its clients already send. `NAME:latest` reaches `NAME` anyway.
        args["aliases"].insert(0, parsed.name.removesuffix(":latest"))
    return args


def new_model(
    source: str,
    server: Server,
    report: Report,
    *,
    name: str | None = None,
    gpus: float | None = None,
    progress: Progress = True,
) -> tuple[str, Args]:
    """A model that starts when it is asked for, and gives way when another needs its place.

    On one machine this also fetches it, and refuses it if it does not fit.
    """
    args, taken = plain_args(source), server.names()
    if name in taken:
        raise ConfigError(f"there is a model called {name} already; remove it, or use another name")
    name = name or _free_name(args["source"], taken)
    args["aliases"] = [alias for alias in args["aliases"] if alias not in (*taken, name)]
    args["autoscaling"] = {"min_replicas": 0}
    if server.cpus is None:
        args["task"] = task_of(ModelConfig.parse(args))
        return name, args | {"gpus": gpus or 0}

    report = cache(report)  # Each step below finds the files again, and would repeat its notes.
    model = fetch(ModelConfig.parse(args), report, progress=progress)
    model.release()
    args["task"] = model.header.task
    args["cpus"] = share_of_cpus(model.header.task, resources.performance_cores(), server)
    # One engine on every core is faster than several on a share each.
    args["autoscaling"]["max_replicas"] = 1
    if gpus is None and model.header.task == "generate" and (free := _free_gpus(server)):
        gpus = min(free, gpus_needed(name, args, report))
    args["gpus"] = gpus or 0
    for note in runnable(name, ModelConfig.parse(args), report, progress).notes:
        report(f"warning: {name}: {note}")
    return name, args


def share_of_cpus(task: Task, cores: int, server: Server) -> float:
    """Two engines that each spin on every core run twenty times slower, so they take turns."""
    total, models = server.cpus or 0, server.models.values()
    most = min(cores, total - sum(model.cpus * model.min_replicas for model in models))
    if most <= 0:
        raise ConfigError(
            f"the models' min_replicas hold all {total:g} CPUs, so no other could ever start. Set "
            "`autoscaling: {min_replicas: 0}` on one so that models take turns, and `drover apply`"
        )
    beside_all = total - sum(model.cpus * max(1, model.min_replicas) for model in models)
    if task != "generate":  # It is used along with a chat model, and must not evict that.
        wanted = max(1, total - cores)
    else:
        wanted = beside_all if beside_all >= max(2, cores / 2) else cores
    share = min(most, wanted)
    return int(share) or share


def gpus_needed(name: str, args: Args, report: Report) -> int:
    """The fewest that hold the model. More would make it no faster, and leave none for others."""
    present = len(usable_gpus(report=report, warn=lambda text: report(f"warning: {text}")))
    for number in range(1, present):
        with previewed(name, ModelConfig.parse(args | {"gpus": number}), report) as sizer:
            plan = sizer.sized(sizer.shape())
        wanted = CONTEXTS[plan.task].enough
        if not plan.footprint.spilled and plan.context >= min(wanted, plan.trained_context or 0):
            return number
    return present


def _free_gpus(server: Server) -> float:
    if server.gpus is None:
        return float("inf")
    return max(0, server.gpus - sum(m.gpus * m.min_replicas for m in server.models.values()))


def _free_name(source: str, taken: set[str]) -> str:
    name, tag = name_for(source), re.sub(r"\W+", "_", parse_source(source).tag or "").lower()
    usual = [name, f"{name}-{tag}"] if tag else [name]
    numbered = (f"{name}-{number}" for number in count(2))
    return next(each for names in (usual, numbered) for each in names if each not in taken)


def _parsed(source: str) -> object:
    try:
        return parse_source(plain_args(source)["source"])
    except ConfigError:
        return None
