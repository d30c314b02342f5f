"""`drover run` and `drover usage`, against a server that is running."""

import json
import os
import signal
import subprocess
from functools import partial

import pexpect
import pytest

from serve_app.config.file import model_app
from serve_app.config.remembered import editing
from serve_app.errors import Unavailable
from tests.support.api_clients import CHAT
from tests.support.cluster import BIN
from tests.support.cluster_states import showing, varied
from tests.support.commands import drover
from tests.support.fake_script import Raw
from tests.support.local_api import SCRIPT, FakeBackend
from tests.support.waiting import soon


@pytest.fixture
def api(monkeypatch):
    with showing(FakeBackend(), varied()) as api:
        monkeypatch.setenv("DROVER_URL", api.url)
        yield api


def said(api):
    return [message["content"] for message in api.backend.bodies()[-1]["messages"]]


@pytest.mark.parametrize(
    ("words", "piped", "sent"),
    [
        (["Say", "it"], b"", "Say it"),
        ([], "Café".encode("utf-16"), "Café"),
        (["Sum up"], b"Line 1\nLine 2\n", "Line 1\nLine 2\n\nSum up"),
    ],
)
def test_a_prompt_or_a_pipe_gets_only_the_answer(api, words, piped, sent):
    done = subprocess.run([BIN / "drover", "run", "m", *words], input=piped, capture_output=True)
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, f"{SCRIPT}\n", b"")
    assert said(api) == [sent]


def test_errors_name_their_cause(api):
    assert "give a prompt" in drover("run", "m", status=2).err
    assert "other" in drover("run", "other", stdin=b"Hi", status=1).err
    api.backend.errors = [Unavailable("there is no room")]
    assert "there is no room" in drover("run", "m", stdin=b"Hi", status=1).err


def test_a_chat_in_the_terminal(api):
    def chat():
        env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        # A test run in the background ignores SIGINT, and so would its children.
        hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        options = {"env": env, "encoding": "utf-8", "preexec_fn": hear}
        child = pexpect.spawn(str(BIN / "drover"), ["run", "m"], **options)
        child.expect(">>>")
        return child

    def say(keys, until="the end"):
        child.send(keys)
        child.expect(until)
        if until == "the end":
            child.expect(">>>")

    script, child = api.backend.script, chat()
    say('"""one\r  two"""\r')
    say("three\x1b\rfour\r")
    assert said(api) == ["one\n  two", SCRIPT, "three\nfour"]

    script.plan = [Raw(200, [*script.recite(CHAT)[:5], None])]
    say("/clear\r", ">>>")
    say("long\r", "ha ha")
    child.sendintr()
    soon(lambda: not api.backend.running)
    child.expect(">>>")
    say("\x1b[200~pasted\nlines\x1b[201~\r")
    assert [text.strip() for text in said(api)] == ["long", "ha ha", "pasted\nlines"]

    script.tokens = [("content", "\x1b]0;title\x07 the end")]
    say("escape\r", "title the end")
    assert not child.before.endswith("\x1b]0;")
    child.expect(">>>")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0

    child = chat()
    soon(lambda: child.send("\x1b[A") and child.expect(["escape", pexpect.TIMEOUT], 1) == 0)
    say("\r")
    assert said(api) == ["escape"]
    child.close()


def test_usage_is_a_table_or_a_document(api):
    drover("run", "m", stdin=b"Hi")
    api.wait_until_idle()
    printed = drover("usage")
    assert printed.out.splitlines()[1].split()[1:] == ["-", "m", "1", "11", "4", "12"]
    assert "no `state_dir`" in printed.err
    assert json.loads(drover("usage", "--json").out)["usage"][0]["generated_tokens"] == 12


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("drover lo", "logs"), ("drover keys re", "revoke"), ("drover rm t", "tiny")],
)
def test_the_shell_completes_commands_and_models(typed, offered, tmp_path):
    with editing() as apps:
        apps.append(model_app("tiny", {"source": "a/b"}))
    words = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" ")), "TMPDIR": str(tmp_path)}
    env = os.environ | words | {"_DROVER_COMPLETE": "complete_bash"}
    done = subprocess.run([BIN / "drover"], env=env, capture_output=True, text=True)
    assert done.stdout.split() == [offered]
