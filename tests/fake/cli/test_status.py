"""`drover status` over HTTP, and over a stand-in for Ray."""

import json
import socket
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from serve_app.cli import status as command
from serve_app.cluster.launcher import deploy
from serve_app.cluster.launcher.deploy import connect
from serve_app.cluster.state import discovery
from serve_app.cluster.state.views import ClusterState
from serve_app.errors import ConfigError, DroverError
from tests.support.cluster_states import cluster_of, showing, traffic, varied, view
from tests.support.local_api import FakeBackend


def status(*words):
    app = typer.Typer()
    app.command()(command.status)
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    ray = SimpleNamespace(addresses=[], cluster=varied())

    def read_state(timeout_s):
        if isinstance(ray.cluster, Exception):
            raise ray.cluster
        return ray.cluster

    monkeypatch.setattr(deploy, "connect", ray.addresses.append)
    monkeypatch.setattr(deploy, "disconnect", lambda: None)
    monkeypatch.setattr(discovery, "read_state", read_state)
    return ray


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("DROVER_API_KEYS", "first,second")
    with showing(FakeBackend(), varied()) as api:
        yield api


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_ray_and_http_give_the_same(api, ray, monkeypatch):
    table, document = status().stdout, json.loads(status("--json").stdout)
    assert "large: no node has 8 GPU" in table and len(document["models"]) == 6
    assert status("--url", f"{api.url}/v1/").stdout == table
    monkeypatch.setenv("DROVER_URL", api.url)
    assert json.loads(status("--json").stdout) == document
    assert ray.addresses == ["auto", "auto"]


def test_an_address_wins_over_the_environment(api, ray, monkeypatch):
    monkeypatch.setenv("DROVER_URL", api.url)
    status("--address", address := api.url.removeprefix("http://"))
    assert ray.addresses == [address]
    with pytest.raises(ConfigError, match="not both"):
        status("--address", address, "--url", api.url)


def test_key_trouble_names_the_variable(api, monkeypatch):
    monkeypatch.setenv("DROVER_API_KEY", "wrong")
    with pytest.raises(DroverError, match="refused the API key; set DROVER_API_KEY"):
        status("--url", api.url)
    monkeypatch.delenv("DROVER_API_KEY")
    monkeypatch.delenv("DROVER_API_KEYS")
    with pytest.raises(DroverError, match="needs an API key"):
        status("--url", api.url)


def test_a_wrong_prefix_is_explained(api):
    with pytest.raises(DroverError, match=r"answered 404 .* route prefix"):
        status("--url", f"{api.url}/a b")


@pytest.mark.parametrize("option", ["--url", "--address"])
def test_a_dead_address_fails_at_once(option, closed_port, ray, monkeypatch):
    monkeypatch.setattr(deploy, "connect", connect)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda address, **_: ray.addresses.append(address))
    with pytest.raises(DroverError, match=f"answers at .*{closed_port}.*`drover serve`"):
        status(option, closed_port)
    assert ray.addresses == []


def test_ray_without_drover_is_an_error(ray):
    ray.cluster = ClusterState()
    with pytest.raises(DroverError, match="Ray is running, but Drover is not"):
        status()


def test_no_ray_is_an_error(monkeypatch):
    def refuse(address, **_):
        raise ConnectionError("Could not find any running Ray instance.")

    monkeypatch.setattr(deploy, "connect", connect)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", refuse)
    with pytest.raises(DroverError, match="no Ray cluster is running on this machine"):
        status()


@pytest.fixture
def outage(ray, monkeypatch):
    """Each pause moves on: a reading, an outage, a reading two seconds later, then Ctrl-C."""
    first, last = (cluster_of(view("m"), traffic=traffic("m", i=(0, 0, n))) for n in (100, 150))
    ray.cluster, steps = first, [ConnectionError("the controller is gone"), last]

    def sleep(seconds):
        if not steps:
            raise KeyboardInterrupt
        ray.cluster = steps.pop(0)

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: -len(steps))
    monkeypatch.setattr(command, "time", clock)


@pytest.mark.parametrize("terminal", [False, True])
def test_watching_outlasts_an_outage_and_shows_the_rate(outage, terminal, monkeypatch):
    from rich.console import Console

    console = Console(force_terminal=terminal, force_interactive=terminal, width=100, _environ={})
    monkeypatch.setattr(command, "results", console)
    before, _, after = status("--watch").stdout.partition("the controller is gone")
    assert "TOKENS/S" in before and " 25.0" in after


def test_watching_json_prints_one_document_a_line(outage):
    result = status("--watch", "--json")
    models = [json.loads(line)["models"][0] for line in result.stdout.splitlines()]
    assert [model["totals"]["i"]["generated_tokens"] for model in models] == [100, 150]
    assert "the controller is gone" in result.stderr
