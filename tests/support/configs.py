"""The configs that Drover ships."""

from pathlib import Path

import yaml

from serve_app.config.document import Document
from serve_app.config.file import load, parse

FOLDER = Path(__file__).parents[2] / "configs"
KUBERAY = FOLDER / "kuberay.yaml"


def manifests():
    """The Kubernetes objects, by kind."""
    return {item["kind"]: item for item in yaml.safe_load_all(KUBERAY.read_text())}


def serve_file(path):
    if path != KUBERAY:
        return load(path)
    data = yaml.safe_load(manifests()["RayService"]["spec"]["serveConfigV2"])
    return parse(Document("serveConfigV2", data, {}))
