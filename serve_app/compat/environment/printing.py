"""A Setup as YAML that is safe to share."""

import shlex
from typing import Any

import yaml

from serve_app.compat.environment.setup import Setup
from serve_app.config.paths import redacted
from serve_app.store.source import RemoteSource, parse_source


def as_yaml(setup: Setup) -> str:
    comments = [
        "Made by `drover check --from-env`, for the CPUs and GPUs of the machine it ran on."
    ]
    for name, origins in setup.origins.items():
        was = "" if origins == [name] else f", to the value of {' and '.join(origins)}"
        comments.append(f"Secret, so not in this file: set {name} in the environment{was}.")
    ingress, model = setup.file.apps
    args: dict[str, Any] = dict(model["args"])
    args["engine_args"] = shlex.join(args["engine_args"])
    for key in ("source", "mmproj", "draft"):
        url = args.get(key)
        if url and url != redacted(url) and isinstance(parse_source(url), RemoteSource):
            args[key] = redacted(url)
            comments.append(f"The URL in `{key}` had a password or a query, which is left out.")
    data = setup.file.data | {"applications": [ingress, model | {"args": args}]}
    heading = "".join(f"# {comment}\n" for comment in comments)
    return heading + yaml.safe_dump(data, sort_keys=False, width=1000)
