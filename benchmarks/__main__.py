"""Runs Drover and its rivals in alternating rounds, one server at a time."""

import argparse
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from serve_app.cluster.launcher.local_node import QUIET

ON_ONE_CLUSTER = ("throughput", "relay", "routing", "idling", "batch")
COMPARED = (*ON_ONE_CLUSTER, "nodes")
"""The parts that every release has, which `--against` therefore runs from that commit."""
PARTS = (*COMPARED, "limits", "footprint", "models", "sharing", "alone", "recovery")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    parser.add_argument("--against", metavar="COMMIT", help="run it too, in alternating rounds")
    parser.add_argument(
        "--rival",
        nargs=2,
        metavar=("NAME", "COMMAND"),
        help="another server for the parts throughput and footprint: `COMMAND PORT GGUF ENGINE` "
        "must serve the model as `chat`, with 4 slots of 4096 tokens and a thread for each core",
    )
    parser.add_argument("--rival-prefix", default="", metavar="PATH", help="its path before /v1")
    options = parser.parse_args()
    users_env = dict(os.environ)  # A rival must not get Drover's settings for Ray.
    os.environ.update(QUIET)  # Before Ray is imported.
    from benchmarks import (
        earlier,
        footprint,
        heavy_alone,
        idling,
        limits,
        on_drover,
        on_rivals,
        recovery,
        rivals,
        sharing,
        throughput,
    )
    from benchmarks.results import Results
    from tests.support import assets

    about = {
        "machine": f"{os.cpu_count()} CPUs, {platform.machine()}",
        "engine": assets.binary().build,
        "model": assets.CHAT,
        "ollama": rivals.install_ollama(),
        "ray": version("ray"),
        "rounds": options.rounds,
    }
    results, parts = Results(), options.parts
    rival = options.rival and rivals.Installed(*options.rival, options.rival_prefix, users_env)
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", flush=True)
        if set(parts) & set(ON_ONE_CLUSTER):
            with on_drover.drover_cluster() as cluster:
                if "idling" in parts:
                    idling.measure(results, cluster, number)
                if "routing" in parts:
                    on_drover.routing(results, cluster, number)
                if "throughput" in parts:
                    throughput.measure(results, cluster)
                    on_drover.slot_gap(results, cluster)
                if "batch" in parts:
                    on_drover.batch(results, cluster)
                if "relay" in parts:
                    on_drover.relay(results, cluster)
        if rival and "throughput" in parts:
            throughput.beside(results, rival)
        if "limits" in parts:
            with on_drover.drover_cluster() as cluster:
                limits.on_a_cluster(results, cluster)
            limits.on_the_default_config(results)
        if "relay" in parts:
            on_rivals.relay(results)
        if "nodes" in parts:
            with on_drover.drover_cluster() as cluster:
                on_drover.several_nodes(results, cluster)
        if "footprint" in parts:
            footprint.measure(results, options.against, rival)
        if "sharing" in parts:
            sharing.measure(results)
        if "alone" in parts and options.against:
            heavy_alone.measure(results, options.against)
        if "recovery" in parts:
            recovery.measure(results)
        if "models" in parts:
            footprint.many_models(results)
        if options.against and (compared := [part for part in parts if part in COMPARED]):
            earlier.measure(results, options.against, compared)
        results.write(options.out, about)
    sys.exit("\n".join(results.missed()) or 0)


main()
