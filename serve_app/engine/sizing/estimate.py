"""Asks llama-fit-params, which builds the model and its caches without allocating them."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from serve_app.engine.build import config_ini
from serve_app.engine.build.binary import Binary, parse_flags
from serve_app.engine.build.commands import run
from serve_app.engine.build.records import cached_probe
from serve_app.engine.options.arguments import arguments, environment, value_of
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import split_options
from serve_app.errors import EngineError

HOST = "Host"
_MIB = 2**20
_LOG_TRIES = 3
_ROW = re.compile(r"(?m)^(\w+) (\d+) (\d+) (\d+) *$")
# These would hide the answer, or change from call to call without changing it.
_LEFT_OUT = re.compile(r"--log-.*|-v|--verbos.*|-lv|-t|--threads|--fit|-fit")


class Usage(NamedTuple):
    """Bytes on one device."""

    weights: int = 0
    kv_cache: int = 0
    compute: int = 0


class Geometry(NamedTuple):
    """In tokens, as the engine has them after its own rules and any overrides."""

    window: int
    batch: int
    context: int


@dataclass(frozen=True)
class Estimator:
    build: Binary
    """The engine itself, or another build where that has no llama-fit-params."""
    remember: bool = True
    """Whether to keep the answers on disk, so that the next start need not ask."""
    _answers: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def usage(self, plan: Plan, *, repacked: bool = True) -> dict[str, Usage]:
        """What the model and its caches take, by device. No draft, projector or adapter.

        Without `repacked`, it leaves out the weights that the engine copies into a CPU's layout.
        """
        argv = [*self._command(plan, repacked), "--fit-print", "on"]
        answer = self._once(plan, argv, partial(self._run, plan, argv))
        rows = {
            name: Usage(*(int(size) * _MIB for size in sizes))
            for name, *sizes in _ROW.findall(answer)
        }
        if HOST not in rows:
            raise EngineError(f"llama-fit-params printed no figures: {answer[-300:]!r}")
        return rows

    def geometry(self, plan: Plan) -> Geometry:
        argv = [*self._command(plan), "--fit-print", "on", "--verbose"]

        def ask() -> str:
            found = dict(re.findall(r": (n_swa|n_ubatch|n_ctx) += (\d+)", self._run(plan, argv)))
            return " ".join(found.get(name, "0") for name in ("n_swa", "n_ubatch", "n_ctx"))

        return Geometry(*map(int, self._once(plan, argv, ask).split()))

    def mapped(self, plan: Plan) -> int:
        """The weights on the host that are read from the file in place."""
        args = arguments(plan, Path("/"))
        mode = value_of(args, "-lm", "--load-mode") or "auto"
        if "--no-mmap" in args or not mode.startswith(("auto", "mmap")):
            return 0
        return self.usage(plan, repacked=False)[HOST].weights

    def failures(self, plan: Plan) -> Iterator[str]:
        """Logs of a model that it can't build. It aborts, and may lose the lines that say why."""
        for _ in range(_LOG_TRIES):
            try:
                yield self._run(plan, self._command(plan))
            except EngineError as error:
                yield error.message

    def offload(self, plan: Plan, margins: Sequence[int]) -> tuple[tuple[str, str], ...]:
        """The engine's choice of layers and experts that leaves this much free on each GPU."""
        argv = [*self._command(replace(plan, offload=())), "--fit-target", fit_target(margins)]
        if not (printed := re.search(r"(?m)^-c \d+ (-ngl .*)$", self._run(plan, argv))):
            raise EngineError("llama-fit-params printed no arguments")
        words = shlex.split(printed[1])
        return (*zip(words[::2], words[1::2], strict=True), ("--fit", "off"))

    def _command(self, plan: Plan, repacked: bool = True) -> list[str]:
        """llama-server's own command line, less the flags that only a server has."""
        tool = self.build.tool("llama-fit-params")
        known = parse_flags(
            cached_probe(tool, "help", partial(self._run, plan, [str(tool), "--help"]))
        )
        options = split_options(arguments(plan, Path("/")))
        kept = [o for o in options if o[0] in known and not _LEFT_OUT.fullmatch(o[0])]
        # Weights that the engine repacks for the CPU would be missing from the figures.
        unpacked = ["--no-repack"] if repacked and "--no-repack" in known else []
        return [str(tool), *(word for option in kept for word in option), *unpacked]

    def _once(self, plan: Plan, argv: Sequence[str], ask: Callable[[], str]) -> str:
        variables = sorted(item for item in os.environ.items() if item[0].startswith("LLAMA_ARG_"))
        machine = config_ini.settings(self.build, os.environ), [d.description for d in plan.gpus]
        question = repr((self.build.build, argv, variables, machine))
        if question not in self._answers:
            answer = cached_probe(plan.weights, question, ask) if self.remember else ask()
            self._answers[question] = answer
        return self._answers[question]

    def _run(self, plan: Plan, argv: Sequence[str]) -> str:
        env = environment(replace(plan, binary=self.build), os.environ)
        return run(argv, "llama-fit-params", env=env, timeout_s=plan.config.load_timeout_s)


def fit_target(margins: Sequence[int]) -> str:
    return ",".join(str(-(-margin // _MIB)) for margin in margins)
