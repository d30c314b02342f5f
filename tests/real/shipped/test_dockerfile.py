"""The Dockerfile without Docker: linted, and its own steps run under a folder that stands for /."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.support.hadolint import hadolint

ROOT = Path(__file__).parents[3]
TEXT = re.sub(r"\\\n", " ", re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()))
STEPS = [line.split(None, 1) for line in TEXT.splitlines() if line]


def only(instruction):
    (rest,) = [rest for word, rest in STEPS if word == instruction]
    return rest


def test_hadolint_finds_nothing():
    def lint(text):
        command = [hadolint(), "--failure-threshold", "style", "-"]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    text = (ROOT / "Dockerfile").read_text()
    assert (lint(text).returncode, lint(text).stdout) == (0, "")
    assert "DL3002" in lint(text.replace("USER 1000:1000", "USER root")).stdout


def build(root, env):
    """All but apt-get. Offline, pip must find the pinned packages in the tests' own environment."""
    home = Path(re.sub("^/", f"{root}/", only("WORKDIR")))
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home / "venv"}))
    # Its own pip comes first: once it borrows these libraries, pip would seem to be installed.
    venv.create(home / "venv", symlinks=True, with_pip=True)
    (site / "tests.pth").write_text(sysconfig.get_path("purelib"))
    sent = re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text())
    for word, rest in STEPS:
        rest = re.sub(r"(?<=[\s=])/(?=(opt|app|usr/local|data|home)\b)", f"{root}/", rest)
        if word == "COPY":
            *sources, target = rest.split()
            for source in sources:
                assert source.split("/")[0] in sent
                (home / target).mkdir(exist_ok=True)
                if (ROOT / source).is_dir():
                    ignore = shutil.ignore_patterns("__pycache__")
                    shutil.copytree(ROOT / source, home / target, ignore=ignore, dirs_exist_ok=True)
                else:
                    shutil.copy(ROOT / source, home / target)
        elif word == "RUN" and not rest.startswith("apt-get"):
            assert all(path.startswith(str(root)) for path in re.findall(r"\s(/\S*)", rest))
            done = subprocess.run(rest, shell=True, cwd=home, env=env, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
        elif word == "ENV":
            pairs = (pair.replace("${PATH}", env["PATH"]).split("=", 1) for pair in rest.split())
            env = env | dict(pairs)
    return home, site, env


def test_its_steps_install_a_compiled_drover_that_finds_the_engine_in_app(tmp_path, engine):
    for folder in ("app", "usr/local/bin", "base"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "app/llama-server").symlink_to(engine.path)
    (tmp_path / "base/python3").symlink_to(sys._base_executable)
    env = {
        "PATH": f"{tmp_path}/usr/local/bin:{tmp_path}/base:/usr/bin:/bin",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards.
    }
    home, site, env = build(tmp_path, env)
    assert any(site.glob("serve_app/cluster/deployments/__pycache__/replica.*.pyc"))

    def run(*command):
        done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "--model" in run(*json.loads(only("ENTRYPOINT")), "--help")
    report = run(tmp_path / "usr/local/bin/drover", "doctor")
    assert f"{tmp_path}/usr/local/bin/llama-server (PATH)" in report and engine.build in report
    assert f"{tmp_path}/data/drover " in report and f"{tmp_path}/data/huggingface/hub " in report


def test_the_health_check_follows_readiness():
    class Ingress(BaseHTTPRequestHandler):
        status = 503

        def do_GET(self):
            self.send_response(self.status if self.path == "/ready" else 404)
            self.end_headers()

    def healthy():
        command = json.loads(only("HEALTHCHECK").partition("CMD")[2])
        env = {"PATH": os.environ["PATH"], "PORT": str(server.server_port)}
        return subprocess.run(command, env=env).returncode == 0

    with HTTPServer(("127.0.0.1", 0), Ingress) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert not healthy()
            Ingress.status = 200
            assert healthy()
        finally:
            server.shutdown()
    assert not healthy()
