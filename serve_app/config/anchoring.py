"""Makes a config's paths absolute, for a server whose working folder is another."""

import os
from typing import Any

from serve_app.config.file import App, ServeFile
from serve_app.config.paths import absolute

_PATHS = ("api_keys_file", "state_dir", "kv_store", "staging", "dir")
_PATHS_OR_NAMES = ("source", "mmproj", "draft", "lora", "chat_template", "engine_args")


def with_absolute_paths(file: ServeFile) -> ServeFile:
    def anchored(app: App) -> App:
        ours = app["name"] in file.models or app["name"] in file.ingresses
        args = app.get("args") if ours else None
        return app | {"args": {k: _anchored(k, v) for k, v in args.items()}} if args else app

    return file.with_apps([anchored(app) for app in file.apps])


def _anchored(key: str, value: Any) -> Any:
    if isinstance(value, dict) and key in _PATHS:
        return {name: _anchored(name, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_anchored(key, each) for each in value]
    if not isinstance(value, str) or "://" in value or value.startswith(("/", "~")):
        return value
    exists = os.path.isfile if key == "engine_args" else os.path.exists
    is_here = key in _PATHS_OR_NAMES and any(map(exists, (value, value.rpartition(":")[0])))
    return str(absolute(value)) if key in _PATHS or is_here else value
