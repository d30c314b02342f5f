"""A copy of Drover that differs as its next release might."""

import shutil
from pathlib import Path

import serve_app
from serve_app.cluster.ray_compat import kv
from serve_app.cluster.state.records import REPORT

NEW_FIELD = '    novelty: str = "new"\n'
EDITS = {
    "engine/calls.py": [
        # In the middle of each class, where a pickle of its values would go wrong.
        ("    tools: bool = False\n", NEW_FIELD + "    tools: bool = False\n"),
        ("    buffered: bool = False\n", NEW_FIELD + "    buffered: bool = False\n"),
        ('\n    queued_s: float = 0.0\n    revision: str = ""\n', None),
    ],
    "cluster/state/records.py": [("    busy: int = 0\n", None)],
    "cluster/routing/messages.py": [("ReplicaRequest", "RoutedCall")],
    "cluster/routing/backend.py": [("ReplicaRequest", "RoutedCall")],
    "cluster/routing/model_client.py": [("ReplicaRequest", "RoutedCall")],
    "cluster/routing/router.py": [("ReplicaRequest", "RoutedCall")],
    "api/app.py": [('{"status": "ok"}', '{"status": "ok", "release": "next"}')],
}


def next_release(folder):
    """Returns the `runtime_env` that runs it."""
    copy = shutil.copytree(Path(serve_app.__file__).parent, folder / "serve_app")
    for name, edits in EDITS.items():
        text = (copy / name).read_text()
        for old, new in edits:
            assert old in text, (name, old)
            text = text.replace(old, new or old + NEW_FIELD)
        (copy / name).write_text(text)
    return {"env_vars": {"PYTHONPATH": str(folder)}}


def runs_next_release(replica):
    return "novelty" in kv.get(REPORT + replica)
