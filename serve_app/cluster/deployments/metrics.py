"""Drover's metrics, through Ray's exporter, which puts `ray_` before each name."""

from ray.util.metrics import Counter, Gauge, Histogram

from serve_app.api.request.record import RequestRecord
from serve_app.cluster.ray_compat.metrics import export_zero
from serve_app.cluster.state.records import ReplicaReport

_WAITS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
_STEPS = [0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 1]
_WATCHED_STATUSES = ("200", "429", "500", "503")


class RequestMetrics:
    def __init__(self) -> None:
        model = ("model",)
        self._requests = Counter("drover_requests", "Requests that ended.", ("model", "status"))
        self._tokens = Counter("drover_tokens", "Tokens by kind.", ("model", "key", "kind"))
        self._failovers = Counter("drover_failovers", "Moves to another engine.", model)
        self._queue = Histogram("drover_queue_seconds", "Wait for a slot.", _WAITS, model)
        self._first = Histogram("drover_first_token_seconds", "Time to first token.", _WAITS, model)
        self._step = Histogram("drover_token_seconds", "Time per later token.", _STEPS, model)
        self._announced: set[str] = set()

    def announce(self, model: str) -> None:
        """Starts the counters that alerts watch. A model's first request does this too."""
        if model not in self._announced:
            self._announced.add(model)
            export_zero(self._failovers, {"model": model})
            for status in _WATCHED_STATUSES:
                export_zero(self._requests, {"model": model, "status": status})

    def observe(self, record: RequestRecord) -> None:
        tags = {"model": record.model or "none"}
        self.announce(tags["model"])
        self._requests.inc(1, tags | {"status": str(record.status)})
        if record.failovers:
            self._failovers.inc(record.failovers, tags)
        counts = {
            "prompt": record.prompt_tokens,
            "cached": record.cached_tokens,
            "generated": record.generated_tokens,
        }
        for kind, count in counts.items():
            labels = tags | {"key": record.key or "none", "kind": kind}
            if count:
                self._tokens.inc(count, labels)
            elif record.prompt_tokens:
                export_zero(self._tokens, labels)
        if record.replica:
            self._queue.observe(record.queued_s, tags)
        if record.first_token_s is not None:
            self._first.observe(record.first_token_s, tags)
            if record.generated_tokens > 1:
                decoding_s = record.duration_s - record.first_token_s
                self._step.observe(decoding_s / (record.generated_tokens - 1), tags)


class EngineMetrics:
    def __init__(self, model: str, replica: str) -> None:
        self._model, self._replica = {"model": model}, {"model": model, "replica": replica}
        self._gauges = {
            name: Gauge(f"drover_{name}", text, ("model", "replica"))
            for name, text in (
                ("slots", "Slots of a replica that can serve."),
                ("busy_slots", "Slots that hold a request."),
                ("failing", "1 while a replica cannot start its engine."),
            )
        }
        self._counters = {
            name: Counter(f"drover_engine_{name}", text, ("model",))
            for name, text in (
                ("starts", "Engine processes started, for any reason."),
                ("wakes", "Engines started for a request after sleep."),
                ("restarts", "Engines replaced after a crash or a stall."),
                ("prompts_not_kept", "Conversations that did not fit the prompt cache."),
            )
        }
        self._counted = dict.fromkeys(self._counters, 0)
        for counter in self._counters.values():
            export_zero(counter, self._model)

    def observe(self, report: ReplicaReport, slots: int) -> None:
        serving = report.state in ("ready", "asleep")
        self._gauges["slots"].set(slots if serving else 0, self._replica)
        self._gauges["busy_slots"].set(report.busy, self._replica)
        self._gauges["failing"].set(int(report.state == "failed"), self._replica)
        for name, counter in self._counters.items():
            if (more := getattr(report, name) - self._counted[name]) > 0:
                counter.inc(more, self._model)
                self._counted[name] += more
