"""Drover's metrics through the recorder that Ray's agent exports with, and no cluster."""

import pytest
from prometheus_client import generate_latest
from ray._private.telemetry.open_telemetry_metric_recorder import OpenTelemetryMetricRecorder
from ray.util import metrics as ray_metrics

from serve_app.api.request.record import RequestRecord
from serve_app.cluster.deployments.metrics import EngineMetrics, RequestMetrics
from serve_app.cluster.state.records import ReplicaReport
from tests.support import monitoring
from tests.support.monitoring import total

CHAT = {"model": "m", "key": "team", "replica": "r", "prompt_tokens": 30, "generated_tokens": 11}


@pytest.fixture(scope="module")
def samples():
    agent = OpenTelemetryMetricRecorder(gauge_metric_ttl_seconds=600)

    def native(register):
        class Native:
            def __init__(self, name, description, *rest):
                self.name = name
                register(name, description, *rest[:-1])

            def record(self, value, tags):
                agent.set_metric_value(self.name, tags, value)

        return Native

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray_metrics, "CythonCount", native(agent.register_counter_metric))
        patch.setattr(ray_metrics, "CythonGauge", native(agent.register_gauge_metric))
        patch.setattr(ray_metrics, "CythonHistogram", native(agent.register_histogram_metric))
        requests, calm, shaky = RequestMetrics(), *(EngineMetrics(m, "r") for m in "mn")
    requests.observe(RequestRecord("1", "/", **CHAT, queued_s=0.2, first_token_s=1, duration_s=1.3))
    requests.observe(RequestRecord("2", "/", model="n", status=503, failovers=2))
    requests.observe(RequestRecord("3", "/", status=401))
    calm.observe(ReplicaReport(digest="d", state="ready", busy=3, starts=1), 4)
    for restarts in (1, 1, 3):
        shaky.observe(ReplicaReport(digest="d", state="failed", restarts=restarts), 4)
    return monitoring.samples_in(generate_latest().decode())


@pytest.mark.parametrize(
    ("name", "labels", "value"),
    [
        ("requests_total", {"model": "m", "status": "200"}, 1),
        ("requests_total", {"model": "none", "status": "401"}, 1),
        ("tokens_total", {"key": "team", "kind": "prompt"}, 30),
        ("tokens_total", {"key": "team", "kind": "generated"}, 11),
        ("failovers_total", {"model": "n"}, 2),
        ("queue_seconds_sum", {}, 0.2),
        ("first_token_seconds_sum", {}, 1),
        ("token_seconds_sum", {}, 0.03),
        ("busy_slots", {"model": "m"}, 3),
        ("slots", {}, 4),
        ("failing", {"model": "n"}, 1),
        ("engine_starts_total", {"model": "m"}, 1),
        ("engine_restarts_total", {"model": "n"}, 3),
        # What has not happened yet is there, so that its first time is an increase.
        ("requests_total", {"model": "m", "status": "503"}, 0),
        ("tokens_total", {"key": "team", "kind": "cached"}, 0),
        ("failovers_total", {"model": "m"}, 0),
        ("engine_restarts_total", {"model": "m"}, 0),
        ("engine_wakes_total", {"model": "m"}, 0),
    ],
)
def test_values(samples, name, labels, value):
    assert total(samples, f"ray_drover_{name}", **labels) == pytest.approx(value)


def test_a_healthy_model_has_every_series_that_the_dashboard_and_alerts_ask_for(samples):
    assert monitoring.all_faults([s for s in samples if s.labels["model"] == "m"]) == []


def test_every_metric_is_queried_and_documented(samples):
    names = {s.name for s in samples if not s.name.endswith(("_sum", "_count"))}
    assert names == {name for q, _ in monitoring.queries() for name, _ in monitoring.selectors(q)}
    manual = (monitoring.FOLDER.parents[1] / "docs" / "monitoring.md").read_text()
    assert [name for name in names if f"`{name.removesuffix('_bucket')}`" not in manual] == []


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("sum by (model) (rate(ray_drover_requests[5m]))", ""),
        ("sum by (model) (rate(drover_requests_total[5m]))", ""),
        ("sum by (key) (ray_drover_requests_total)", ""),
        ('sum by (model) (ray_drover_tokens_total{kind="output"})', ""),
        ("sum by (model) (ray_drover_tokens_total)", "{{kind}}"),
        ("sum by (model) (ray_drover_tokens_total)", "{{ $labels.kind }}"),
    ],
)
def test_a_wrong_query_is_noticed(samples, query, text):
    assert len(monitoring.faults(query, text, samples)) == 1
