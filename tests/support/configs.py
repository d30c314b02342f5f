"""The configs that Drover ships."""

from pathlib import Path

import yaml

FOLDER = Path(__file__).parents[2] / "configs"
KUBERAY = FOLDER / "kuberay.yaml"


def manifests():
    """The Kubernetes objects, by kind."""
    return {item["kind"]: item for item in yaml.safe_load_all(KUBERAY.read_text())}
