"""Every name that users rely on is in `surface/`, and every name there is still in the code."""

import inspect
import json
import pkgutil
import re
import tomllib
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import typer.main
from pydantic import BaseModel

import serve_app
from tests.released import internals, scan
from tests.released.machine import V1, enter

FOLDER = Path(__file__).parent / "surface"
# Drover only sets these for its own processes, or refuses them.
OWN_VARIABLES = {
    "LLAMA_ARG_ENDPOINT_PROPS",
    "LLAMA_ARG_HFD_REPO",
    "LLAMA_ARG_PREFILL_ASSISTANT",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    "LLAMA_ARG_STATIC_PATH",
    "LLAMA_CACHE",
    "OMP_NUM_THREADS",
}
# These steer Drover's own retries and fallbacks, and no document names them.
OWN_CODES = {"damaged_model", "engine_restarting", "model_file_absent", "unsupported_model"}
TEXT = "/v1/completions"
KEY = {"authorization": "Bearer sk-rotated"}


def check(name, found, mentioned=()):
    """A pinned line that is only `mentioned` in the code counts as present."""
    found, pinned = set(found), (FOLDER / f"{name}.txt").read_text().splitlines()
    gone, new = set(pinned) - found - set(mentioned), found - set(pinned)
    faults = [f"released; may never be removed: {line}" for line in sorted(gone)]
    faults += [f"add this line to surface/{name}.txt: {line}" for line in sorted(new)]
    assert not faults, "\n".join(faults)
    assert pinned == sorted(set(pinned)), f"run LC_ALL=C sort -u on surface/{name}.txt"


@pytest.fixture(scope="module")
def api(tmp_path_factory, fake_env):
    with pytest.MonkeyPatch.context() as monkeypatch:
        enter(tmp_path_factory.mktemp("surface"), monkeypatch)
        monkeypatch.setenv("DROVER_LLAMA_SERVER", fake_env["DROVER_LLAMA_SERVER"])
        models = {"m": {"source": str(V1 / "sources/small.gguf")}}
        settings = {"api_keys_file": str(V1 / "keys.yaml"), "cors_origins": ["http://a.invalid"]}
        with internals.ingress(models, model="m", **settings) as api:
            yield api


@pytest.fixture(scope="module")
def deployments():
    return {
        "ingress": internals.deployments(serve_app.build_ingress({})),
        "model": internals.deployments(serve_app.build_model({"source": "org/repo"})),
    }


def within(annotation):
    yield annotation
    for inner in get_args(annotation):
        yield from within(inner)


def fields(model, prefix=""):
    """Each field of a pydantic model and of those inside it, by its dotted name."""
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        for inner in within(field.annotation):
            if inspect.isclass(inner) and not get_origin(inner) and issubclass(inner, BaseModel):
                yield from fields(inner, f"{key}.")


def test_config_keys(deployments):
    low, high = internals.replica_bounds(deployments["model"]["Replica"])
    found = [f"model.autoscaling.min_replicas = {low}", f"model.autoscaling.max_replicas = {high}"]
    for section, model in internals.SETTINGS.items():
        for key, field in fields(model, f"{section}."):
            found.append(key)
            if not field.is_required():
                default = field.get_default(call_default_factory=True)
                # The keys inside a mapping have lines of their own.
                found.append(f"{key} = {json.dumps(default, default=lambda _: {})}")
            for inner in within(field.annotation):
                if get_origin(inner) is Literal:
                    found += [f"{key} accepts {json.dumps(value)}" for value in get_args(inner)]
    check("config", found)


def test_environment_variables():
    found = {name for name in scan.variables() if not name.startswith("RAY_SERVE_")}
    check("variables", found - OWN_VARIABLES, mentioned=scan.strings())


def usage(command, name):
    yield name
    arguments = [param for param in command.params if param.param_type_name == "argument"]
    for param in command.params:
        if param in arguments:
            labels = [f"{name} <argument {arguments.index(param) + 1}>"]
        else:
            value = "" if param.is_flag else " <value>"
            labels = [f"{name} {flag}{value}" for flag in param.opts]
            yield from (f"{name} {flag}" for flag in param.secondary_opts)
        yield from labels
        if not param.required:
            yield from (f"{label} = {json.dumps(param.default, default=str)}" for label in labels)
    for word, inner in getattr(command, "commands", {}).items():
        yield from usage(inner, f"{name} {word}")


def test_commands():
    root = typer.main.get_command(internals.COMMANDS)
    helps = [f"drover {flag}" for flag in root.context_settings["help_option_names"]]
    check("commands", [*usage(root, "drover"), *helps])


def test_routes(api):
    # A parameter's name is not part of a URL.
    found = [
        f"{method} {re.sub(r'{.*?}', '*', route.path)}"
        for route in api.app.routes
        for method in getattr(route, "methods", {"WEBSOCKET"}) - {"HEAD"}
    ]
    check("routes", found)


def test_headers(api):
    def ask(headers, **body):
        return api.post(TEXT, headers, **{"prompt": "Hello", "max_tokens": 1} | body)

    ask({"x-api-key": "sk-slow"})
    replies = {
        "whole": ask(KEY),
        "stream": ask(KEY, stream=True),
        "cors": ask(KEY | {"origin": "http://a.invalid"}),
        "401": ask({}),
        "405": api.http.get(TEXT),
        "429": ask({"x-api-key": "sk-slow"}),
        "status": api.http.get("/status", headers=KEY),
        "ui": api.http.get("/ui"),
    }
    # Which of these a reply has is the web server's choice.
    framing = {"content-length", "date", "server", "transfer-encoding", "vary"}
    found = [f"reply {k} {name}" for k, r in replies.items() for name in {*r.headers} - framing]
    exposed = replies["cors"].headers["access-control-expose-headers"].split(", ")
    found += [f"exposed {name}" for name in exposed]

    background = ask(KEY | {"x-drover-priority": "batch"})
    heeded = {
        "authorization": replies["whole"].is_success,
        "user-agent": "detail" in ask({"user-agent": "llm-ls/0.5"}).json(),
        "x-api-key": ask({"x-api-key": "sk-rotated"}).is_success,
        "x-drover-priority": json.loads(internals.log_line(api, background))["background"],
        "x-request-id": ask(KEY | {"x-request-id": "mine"}).headers["x-request-id"] == "mine",
    }
    found += [f"request {name}" for name, works in heeded.items() if works]
    # This finds the headers that none of these requests brings out.
    found += [f"named {s.lower()}" for s in scan.strings() if re.fullmatch(r"(?i)x(-[a-z]+)+", s)]
    check("headers", found)


def test_error_codes():
    check("error_codes", scan.error_codes() - OWN_CODES)


def test_metrics():
    check("metrics", scan.metrics())


def test_status_fields():
    check("status", [key for key, _ in fields(internals.STATUS)])


def test_model_fields(api):
    check("model_fields", api.http.get("/v1/models/m", headers=KEY).json())


def test_log_fields(api):
    response = api.post(TEXT, KEY, prompt="Hello", max_tokens=1)
    check("log", json.loads(internals.log_line(api, response)))


def test_deployment_names(deployments):
    check("deployments", [f"{app} {name}" for app, names in deployments.items() for name in names])


def signature(name, function):
    yield name
    for place, param in enumerate(inspect.signature(function).parameters.values(), 1):
        if param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
            yield f"{name} takes any {param.kind.description} arguments"
            continue
        if param.kind is not param.KEYWORD_ONLY:
            yield f"{name} {param.name} is argument {place}"
        if param.kind is not param.POSITIONAL_ONLY:
            yield f"{name} {param.name}"
        if param.default is not param.empty:
            yield f"{name} {param.name} = {param.default!r}"


def test_python_names():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    found = [f"script {name} runs {target}" for name, target in project["scripts"].items()]
    for name in [
        *(f"serve_app.{name}" for name in serve_app.__all__),
        *project["scripts"].values(),
    ]:
        found += signature(name, pkgutil.resolve_name(name))
    check("python", found)
