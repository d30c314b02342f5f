"""The status document as text for a terminal."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from serve_app.api.status.document import ModelStatus, Process, ReplicaStatus, Status
from serve_app.cli.output import printable

_WINDOW_S = 10
_COLOURS = {
    "ready": "green",
    "failed": "red",
    **dict.fromkeys(("starting", "restarting", "waiting", "pending", "draining"), "yellow"),
}


class Rates:
    """Generated tokens per second by model, over the last ten seconds."""

    def __init__(self) -> None:
        self._highest: dict[tuple[str, str], int] = {}
        self._samples: deque[tuple[float, Counter[str]]] = deque()

    def update(self, status: Status, now: float) -> dict[str, float]:
        gained: Counter[str] = Counter()
        for model in status.models:
            for ingress, totals in model.totals.items():
                # A total seems to fall when this reading is from an ingress with an older view.
                before = self._highest.get((model.name, ingress), totals.generated_tokens)
                self._highest[model.name, ingress] = max(before, totals.generated_tokens)
                gained[model.name] += max(0, totals.generated_tokens - before)
        self._samples.append((now, gained))
        while len(self._samples) > 2 and self._samples[1][0] <= now - _WINDOW_S:
            self._samples.popleft()
        (since, _), *later = self._samples
        if now <= since:
            return {}
        return {m.name: sum(g[m.name] for _, g in later) / (now - since) for m in status.models}


def table(status: Status, rates: Mapping[str, float] | None = None) -> Text:
    heads = ["MODEL", "STATE", "REPLICAS", "BUSY SLOTS", "IN FLIGHT", "REQUESTS"]
    if rates is not None:
        heads.append("TOKENS/S")
    models = [_model_row(model, rates) for model in status.models]
    replicas = [row for m in status.models for r in m.replicas for row in _replica_rows(m, r)]
    doing = f": {printable(status.reason)}" if status.reason else "."
    sections = [
        Text("" if status.state == "running" else f"Drover is {status.state}{doing}", "yellow"),
        aligned(heads, models) if models else Text("No models."),
        aligned(["REPLICA", "STATE", "BUSY", "NODE", "BUILD", "HARDWARE"], replicas),
        Text("\n").join(_reasons(status)),
        Text("\n".join(map(printable, status.problems)), "red"),
        _cluster(status),
    ]
    return Text("\n\n").join(section for section in sections if section)


def _model_row(model: ModelStatus, rates: Mapping[str, float] | None) -> list[str]:
    requests = sum(totals.requests for totals in model.totals.values())
    slots = f"{model.busy_slots}/{model.slots}"
    row = [model.name, model.state, model.running_replicas, slots, model.in_flight, requests]
    if rates is not None:
        row.append(f"{rates[model.name]:.1f}" if model.name in rates else "-")
    return [str(cell) for cell in row]


def _replica_rows(model: ModelStatus, replica: ReplicaStatus) -> Iterator[list[str]]:
    state = f"{replica.state} (old config)" if replica.outdated else replica.state
    start = [f"{model.name}/{replica.id}", state, str(replica.busy_slots)]
    if not replica.processes:
        yield [*start, (replica.node_id or "-")[:8], "-", "-"]
    for process in replica.processes:
        yield [*start, process.node, process.build or "-", _hardware(process)]
        start = ["", "", ""]


def _hardware(process: Process) -> str:
    parts = [f"GPU {','.join(process.gpus)}"] if process.gpus else []
    parts.append(_count(process.threads, "thread"))
    if process.cores:
        runs = groupby(enumerate(sorted(process.cores)), key=lambda pair: pair[1] - pair[0])
        spans = [[core for _, core in run] for _, run in runs]
        listed = ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
        parts.append(f"{'core' if len(process.cores) == 1 else 'cores'} {listed}")
    return ", ".join(parts)


def _reasons(status: Status) -> Iterator[Text]:
    for model in status.models:
        own = [
            (f"{model.name}/{r.id}", r.reason) for r in model.replicas if r.reason != model.reason
        ]
        for name, reason in ((model.name, model.reason), *own):
            if reason:
                text = "\n  ".join(printable(line) for line in reason.splitlines())
                yield Text.assemble((f"{printable(name)}: ", "bold"), text)


def _cluster(status: Status) -> Text:
    if not (nodes := status.nodes):
        return Text()
    parts = [_count(len(nodes), "node")]
    for name, total, free in (
        ("CPUs", sum(n.cpus for n in nodes), sum(n.free_cpus for n in nodes)),
        ("GPUs", sum(n.gpus for n in nodes), sum(n.free_gpus for n in nodes)),
    ):
        if total:
            parts.append(f"{round(total - free, 2):g} of {total:g} {name} reserved")
    if status.state != "running":
        return Text(", ".join(parts))
    if serving := sum(ingress.running_replicas for ingress in status.ingresses):
        return Text(", ".join([*parts, _count(serving, "ingress replica")]))
    return Text.assemble(", ".join(parts), (". No ingress is running to take requests.", "red"))


def aligned(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Text:
    """Pads cells into columns. Rich's Table would truncate long names, even in a pipe."""
    if not rows:
        return Text()
    cells = [[printable(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines: list[Text] = []
    for row in cells:
        line = Text(style="" if lines else "bold")
        for head, cell, width in zip(heads, row, widths, strict=True):
            line.append(cell, _COLOURS.get(cell.partition(" ")[0]) if head == "STATE" else None)
            line.append(" " * (width - cell_len(cell) + 2))
        line.rstrip()
        lines.append(line)
    return Text("\n").join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
