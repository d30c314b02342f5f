"""Real coding agents read a file, edit it and run a command. `make test-clients` runs this.

No small model can drive them, so the calls are scripted. The prompts that they caused then go to a
real engine, which says how much of each it had cached.
"""

import itertools
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from serve_app.cli.connect import connect
from tests.support import shapes
from tests.support.agent_programs import program
from tests.support.api_clients import CHAT
from tests.support.cluster_states import cluster_of, replica, showing, view
from tests.support.local_api import EngineBackend, FakeBackend, model, serving

KEY, CONTEXT = "sk-for-agents", 131_072
TASK = "Change the colour in note.txt to blue, and copy the file."
COPY = "cp note.txt copy.txt"
PATCH = """\
*** Begin Patch
*** Update File: note.txt
@@
-colour: crimson
+colour: blue
*** End Patch
"""


def follow(backend, steps):
    """Has the fake engine make each call in turn, if the request offers that tool."""
    recite = backend.script.recite

    def choose(path, request, tokens=None):
        done = sum(message["role"] == "tool" for message in request["messages"])
        offered = [tool["function"]["name"] for tool in request.get("tools", ())]
        if done == len(steps) or not offered:
            return recite(path, request, [("content", "All"), ("content", " done.")])
        name, arguments = steps[done]
        if name not in offered:
            return recite(path, request, [("content", f"{name} is not among {offered}")])
        first = {"id": f"call{done:05}", "type": "function", "function": {"name": name}}
        text = json.dumps(arguments)
        rest = [{"function": {"arguments": text[n : n + 7]}} for n in range(0, len(text), 7)]
        return recite(path, request, [("tool_calls", [{"index": 0} | c]) for c in (first, *rest)])

    backend.script.recite = choose


class Workplace:
    def __init__(self, api, folder):
        self.api, self.home, self.project = api, folder / "home", folder / "project"
        self.note = self.project / "note.txt"
        self.home.mkdir()
        self.project.mkdir()
        self.note.write_text("colour: crimson\n")

    def settings(self, client, file):
        app = typer.Typer()
        app.command()(connect)
        result = CliRunner().invoke(app, [client, "--url", self.api.url], catch_exceptions=False)
        (self.home / file).parent.mkdir(parents=True, exist_ok=True)
        (self.home / file).write_text(result.stdout)

    def run(self, steps, *command, **more):
        follow(self.api.backend, steps)
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "DROVER_API_KEY": KEY} | more
        done = subprocess.run(
            command,
            cwd=self.project,
            env=env,
            input="",
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert "All done." in done.stdout, done.stdout + done.stderr
        assert (self.project / "copy.txt").read_text() == "colour: blue\n"
        assert {record.status for record in self.api.records} <= {200, 499}
        calls = [call for call in self.api.backend.calls if b'"tools"' in call.body]
        assert len(calls) == len(steps) + 1
        assert len({call.affinity for call in calls}) == 1
        bodies = [json.loads(call.body) for call in calls]
        results = [m["content"] for m in bodies[-1]["messages"] if m["role"] == "tool"]
        assert any("crimson" in result for result in results)
        return bodies


@pytest.fixture
def place(tmp_path, monkeypatch):
    # These programs also call their makers' servers.
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    monkeypatch.setenv("DROVER_API_KEYS", KEY)
    backend = FakeBackend(model("coder", aliases=["gpt-5.5"], facts={"tools": True}))
    with showing(backend, cluster_of(view("coder", replica("r"), context=CONTEXT))) as api:
        yield Workplace(api, tmp_path)


@pytest.fixture(scope="module")
def check_cache(engine):
    backend = EngineBackend(engine)
    template = str(Path(__file__).parents[1] / "real/api/tools.jinja")
    backend.add("m", shapes.path("vision"), context=32_768, slots=1, chat_template=template)

    def check(bodies):
        with serving(backend, key=KEY, model="m") as api:
            asked = ({name: body[name] for name in ("messages", "tools")} for body in bodies)
            usages = [api.whole(CHAT, **ask, max_tokens=1).usage for ask in asked]
        for earlier, usage in itertools.pairwise(usages):
            cached = usage.prompt_tokens_details.cached_tokens
            print(f"{cached} cached of {earlier.prompt_tokens} reusable tokens")
            assert cached >= 0.95 * earlier.prompt_tokens

    yield check
    backend.close()


def codex(place, *options):
    place.settings("codex", ".codex/config.toml")
    # Its own sandbox can't start inside the namespace that these tests run in.
    command = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", *options]
    return program("codex"), *command, TASK


def test_codex(place, check_cache):
    commands = ("cat note.txt", "sed -i s/crimson/blue/ note.txt", COPY)
    check_cache(place.run([("exec_command", {"cmd": each}) for each in commands], *codex(place)))


def test_codex_with_its_custom_tool(place, check_cache):
    """It offers that only to a model whose name it knows."""
    steps = [
        ("exec_command", {"cmd": "cat note.txt"}),
        ("apply_patch", {"input": PATCH}),
        ("exec_command", {"cmd": COPY}),
    ]
    check_cache(place.run(steps, *codex(place, "--model", "gpt-5.5")))


def claude_steps(place):
    file = {"file_path": str(place.note)}
    edit = file | {"old_string": "crimson", "new_string": "blue"}
    return [("Read", file), ("Edit", edit), ("Bash", {"command": COPY})]


def claude():
    return program("claude"), "--allowedTools", "Read,Edit,Bash", "--print", TASK


def test_claude_code(place, check_cache):
    place.settings("claude-code", "settings.sh")
    shell = ("sh", "-c", '. ~/settings.sh && exec "$@"', "-")
    check_cache(place.run(claude_steps(place), *shell, *claude()))


def test_claude_code_with_three_settings_and_a_search_for_tools(place):
    steps = [("ToolSearch", {"query": "select:NotebookEdit"}), *claude_steps(place)]
    own = {"BASE_URL": place.api.url, "API_KEY": KEY, "MODEL": "coder"}
    env = {f"ANTHROPIC_{name}": value for name, value in own.items()}
    first, second, *_ = place.run(steps, *claude(), **env, ENABLE_TOOL_SEARCH="true")
    names = [{tool["function"]["name"] for tool in body["tools"]} for body in (first, second)]
    assert names[1] - names[0] == {"NotebookEdit"}


def test_opencode(place, check_cache):
    place.settings("opencode", ".config/opencode/opencode.json")
    file = {"filePath": str(place.note)}
    steps = [
        ("read", file),
        ("edit", file | {"oldString": "crimson", "newString": "blue"}),
        ("bash", {"command": COPY, "description": "Copy it"}),
    ]
    check_cache(place.run(steps, program("opencode"), "run", TASK))
