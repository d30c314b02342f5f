"""Samples by measure and server, and the table, JSON and chart made from them."""

import json
import statistics
from collections import defaultdict
from pathlib import Path


class Results:
    def __init__(self):
        self.samples = defaultdict(lambda: defaultdict(list))
        self.limits = {}

    def add(self, measure, server, value, most=None):
        """`most` is a limit on the median."""
        if most is not None:
            self.limits[measure, server] = most
        self.samples[measure][server].append(value)
        print(f"  {measure}, {server}: {value:.4g}", flush=True)

    def summary(self):
        return {
            measure: {
                server: {"median": statistics.median(v), "min": min(v), "max": max(v), "samples": v}
                for server, v in servers.items()
            }
            for measure, servers in self.samples.items()
        }

    def missed(self):
        return [
            f"{measure}, {server}: {median:.4g} is above the limit of {most}"
            for (measure, server), most in self.limits.items()
            if (median := statistics.median(self.samples[measure][server])) > most
        ]

    def write(self, folder: Path, about):
        folder.mkdir(parents=True, exist_ok=True)
        summary = self.summary()
        (folder / "results.json").write_text(
            json.dumps({"about": about, "measures": summary}, indent=1)
        )
        chart(summary, folder / "results.png")
        for measure, servers in summary.items():
            print(measure)
            for server, s in servers.items():
                print(f"  {server:<36}{s['median']:>9.4g}  ({s['min']:.4g} to {s['max']:.4g})")
        print(f"Written to {folder}")


def chart(summary, path):
    from matplotlib.figure import Figure

    compared = {measure: servers for measure, servers in summary.items() if len(servers) > 1}
    rows = max(1, -(-len(compared) // 3))
    figure = Figure(figsize=(15, 1.9 * rows), layout="constrained")
    for position, (measure, servers) in enumerate(compared.items(), 1):
        axes = figure.add_subplot(rows, 3, position)
        medians = [s["median"] for s in servers.values()]
        spread = [
            [s["median"] - s["min"] for s in servers.values()],
            [s["max"] - s["median"] for s in servers.values()],
        ]
        colours = ["#1f6feb" if name.startswith("Drover") else "#9aa4b2" for name in servers]
        bars = axes.barh(list(servers), medians, xerr=spread, color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=4)
        axes.set_title(measure, loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=80)
