"""The shipped dashboard's and alerts' queries, and what a scrape lacks for them."""

import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

FOLDER = Path(__file__).parents[2] / "configs" / "monitoring"
_GROUPING = re.compile(r"\bby \(([^)]*)\)")
_SELECTOR = re.compile(r"\b([a-zA-Z_]\w*)\b(?!\s*\()(?:\{([^}]*)\})?")
_MATCHER = re.compile(r'(\w+)(=~|=)"([^"]*)"')
_KEYWORDS = {"sum", "max", "count", "or", "unless", "offset"}


def queries():
    """Each query, with the text that is filled from its labels."""
    dashboard = json.loads((FOLDER / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"], target["legendFormat"]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            yield f"count by ({label}) ({metric})", ""
    for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            yield rule["expr"], " ".join(rule["annotations"].values())


def samples_in(scrape):
    """Drover's samples, under the names that are in the text."""
    # Told a family's type, the parser would add a missing `_total` by itself.
    lines = [line for line in scrape.splitlines() if line.startswith("ray_drover_")]
    return [
        s for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples
    ]


def total(samples, name, **labels):
    """The sum of the matching series, or None if there are none."""
    found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    return sum(found) if found else None


def selectors(query):
    bare = re.sub(r"\[[^]]*]", "", _GROUPING.sub(" . ", query))
    return [(name, text) for name, text in _SELECTOR.findall(bare) if name not in _KEYWORDS]


def faults(query, text, samples):
    grouped = {label.strip() for group in _GROUPING.findall(query) for label in group.split(",")}
    shown = set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?}}", text))
    found = [f"{query}: drops the label {label}" for label in shown - grouped]
    for name, conditions in selectors(query):
        matchers = _MATCHER.findall(conditions)
        assert len(matchers) == conditions.count('"') / 2, f"cannot read {conditions}"
        if not any(s.name == name and _fits(s.labels, matchers, grouped) for s in samples):
            found.append(f"no series {name}{{{conditions}}} with the labels {sorted(grouped)}")
    return found


def all_faults(samples):
    return [fault for query, text in queries() for fault in faults(query, text, samples)]


def _fits(labels, matchers, grouped):
    def holds(label, operator, value):
        pattern = value.replace("$model", ".+") if operator == "=~" else re.escape(value)
        return re.fullmatch(pattern, labels.get(label, ""))

    return all(labels.get(label) for label in grouped) and all(holds(*m) for m in matchers)
