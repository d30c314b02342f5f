import json
import subprocess
import tomllib

import pytest
import typer
import yaml
from typer.testing import CliRunner

from serve_app.cli.connect import connect
from serve_app.errors import DroverError
from tests.support.cluster_states import cluster_of, showing, view
from tests.support.local_api import FakeBackend

ODD = 'big "é" $(x)'


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("DROVER_API_KEYS", "sk-secret")
    app = typer.Typer()
    app.command()(connect)
    models = (
        view("small", context=4096, aliases=["tiny"]),
        view(ODD, context=65_536),
        view("new", context="auto"),
        view("vectors", task="embed"),
    )
    with showing(FakeBackend(), cluster_of(*models)) as api:

        def run(*words):
            result = CliRunner().invoke(app, [*words, "--url", api.url], catch_exceptions=False)
            assert "sk-secret" not in result.output
            return result

        run.url = api.url
        yield run


def exported(script):
    lines = subprocess.check_output(["sh", "-c", f"{script}\nenv"], text=True).splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line)


def test_each_clients_settings_parse_and_hold_the_real_context(run):
    claude = exported(run("claude-code").stdout)
    assert (claude["ANTHROPIC_MODEL"], claude["ANTHROPIC_BASE_URL"]) == (ODD, run.url)
    assert claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    codex = tomllib.loads(run("codex").stdout)
    assert (codex["model"], codex["model_context_window"]) == (ODD, 65_536)
    provider = json.loads(run("opencode").stdout)["provider"]["drover"]
    assert provider["models"][ODD]["limit"]["context"] == 65_536
    assert exported(run("open-webui").stdout)["RAG_EMBEDDING_MODEL"] == "vectors"
    chat, embed = yaml.safe_load(run("continue").stdout)["models"]
    assert (chat["defaultCompletionOptions"]["contextLength"], embed["model"]) == (
        65_536,
        "vectors",
    )


def test_a_context_that_is_too_small_gets_a_warning(run):
    assert "warning" not in run("codex").stderr
    assert "4,096 tokens, which is too small for codex" in run("codex", "--model", "tiny").stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["emacs"], "choose claude-code, codex"),
        (["codex", "--model", "vectors"], "no model called vectors generates"),
        (["codex", "--model", "new"], "settled when it first starts"),
    ],
)
def test_what_cannot_be_printed_says_why(run, words, message):
    with pytest.raises(DroverError, match=message):
        run(*words)
