"""Drover's metrics from every node, as one page in Prometheus's format."""

from collections.abc import Iterable
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from serve_app.api.access.keys import Key

_OURS = ("ray_drover_", "# HELP ray_drover_", "# TYPE ray_drover_")


def merged(pages: Iterable[str], key: Key, models: set[str]) -> bytes:
    """Only what `key` may see. `models` are those that it may use."""

    def visible(labels: dict[str, str]) -> bool:
        own = key.sees_all or labels.get("key", key.name) == key.name
        return own and (key.models is None or labels.get("model") in models)

    families: dict[str, Metric] = {}
    for page in pages:
        ours = "".join(f"{line}\n" for line in page.split("\n") if line.startswith(_OURS))
        for family in text_string_to_metric_families(ours):
            samples, family.samples = family.samples, []
            whole = families.setdefault(family.name, family)
            whole.samples += [sample for sample in samples if visible(sample.labels)]
    return generate_latest(SimpleNamespace(collect=families.values))
