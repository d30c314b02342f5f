"""A Ray cluster of several nodes on loopback, and ways to watch Drover on it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import ray
import yaml

from serve_app.cluster.launcher import deploy
from serve_app.cluster.launcher.local_node import LocalNode, free_port
from serve_app.cluster.ray_compat import kv
from serve_app.cluster.state import discovery, gcs_store
from serve_app.cluster.state.records import SpareWorker
from serve_app.config.document import Document
from serve_app.config.file import INGRESS_PATH, MODEL_PATH, parse
from tests.support import assets
from tests.support.api_clients import CHAT, TEXT, Clients, Streamed, events_in, user
from tests.support.waiting import until

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
KEY = "cluster-test-key"


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ingress_app(**args):
    return {"name": "ingress", "route_prefix": "/", "import_path": INGRESS_PATH, "args": args}


def model_app(name, *, on=None, replicas=(1, 1), env=None, scaling=None, **args):
    """`on` is a node's `role` label."""
    lowest, highest = replicas
    args = {"source": assets.CHAT, "context": 1024} | args
    args["autoscaling"] = {"min_replicas": lowest, "max_replicas": highest} | (scaling or {})
    if on:
        args["node_labels"] = {"role": on}
    app = {"name": name, "route_prefix": None, "import_path": MODEL_PATH, "args": args}
    return app | ({"runtime_env": {"env_vars": env}} if env else {})


class Cluster:
    """Serve's default proxy fronts it, unless `haproxy` asks for the launcher's way."""

    def __init__(self, folder, *, haproxy=False, env=None, **head):
        self.folder, self.key, self.port = Path(folder), KEY, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.node_env = {"DROVER_API_KEYS": KEY, "HF_HUB_OFFLINE": "1"} | (env or {})
        if not haproxy:
            self.node_env["RAY_SERVE_ENABLE_HA_PROXY"] = "0"
        self.apps = {}
        # The nodes share one address, so only one of them can have the port.
        self.host, self.proxy_location = "127.0.0.1", "HeadOnly"
        self._watcher = self.clients()
        self._stack = contextlib.ExitStack()
        self.head = self._stack.enter_context(
            LocalNode(self.node_env, include_log_monitor=False, **head)
        )

    def __enter__(self):
        try:
            self.head.wait()
            self.address, self.dashboard = self.head.address, f"http://{self.head.dashboard}"
            deploy.connect(self.address)
            # Ray's handler raises SystemExit, which pytest would take for one test's failure.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        deploy.disconnect()
        self._stack.close()

    @property
    def env(self):
        return os.environ | self.node_env | {"DROVER_API_KEY": KEY}

    def add_node(self, role, env=None, labels=None, **settings):
        labels = {"role": role} | (labels or {})
        node = LocalNode(
            self.node_env | (env or {}),
            gcs_address=self.address,
            include_log_monitor=False,
            labels=labels,
            **settings,
        )
        return self._stack.enter_context(node)

    def config(self, apps=None):
        return {
            "proxy_location": self.proxy_location,
            "http_options": {"host": self.host, "port": self.port},
            "applications": list(self.apps.values() if apps is None else apps),
        }

    def write(self, name, apps=None):
        path = self.folder / name
        path.write_text(yaml.safe_dump(self.config(apps)))
        return path

    def run(self, *command, check=True, timeout=120):
        done = subprocess.run(
            [BIN / command[0], *command[1:]],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def start(self, *apps):
        """Starts Serve with these applications."""
        self.apps = {app["name"]: app for app in apps}
        deploy.add(parse(Document("cluster", self.config(), {})))

    def put(self, *apps):
        """Adds or changes these applications, as `serve deploy` of the whole config would."""
        self.apps |= {app["name"]: app for app in apps}
        deploy.edit(lambda *_: self.config())

    def drop(self, *names):
        for name in names:
            self.apps.pop(name, None)
        deploy.edit(lambda *_: self.config())

    def clients(self, model=None):
        return Clients(self.url, self.key, model)

    def details(self):
        return discovery.serve_details(30)

    def cpus(self):
        return sum(node.total["CPU"] for node in discovery.nodes())

    def stored(self):
        return gcs_store.read()

    def view(self, name):
        return discovery.read_state(30).models.get(name)

    def wait(self, name, condition, timeout_s=90):
        def check():
            view = self.view(name)
            return view if view and view.digest and condition(view) else None

        return until(check, timeout_s, what=lambda: self.view(name))

    def ready(self, name, replicas=1):
        """Waits until that many replicas serve, and the ingress knows it."""

        def warm(view):
            reports = [r.report for r in view.running if r.report and not r.outdated]
            return len(view.placed) == replicas == sum(report.ready_at > 0 for report in reports)

        view = self.wait(name, warm)
        until(lambda: self.listed().get(name, {}).get("replicas") == replicas)
        return view

    def listed(self):
        try:
            reply = self._watcher.http.get("/v1/models")
        except httpx.TransportError:
            return {}
        return {m["id"]: m for m in reply.json()["data"]} if reply.status_code == 200 else {}

    def problems(self):
        """What /status shows an operator."""
        operator = self._watcher.as_key(gcs_store.local_secret())
        return " ".join(operator.http.get("/status").json()["problems"])

    def in_flight(self, name):
        """Calls that the ingress has open to the model."""
        reports = discovery.read_state(30).traffic.values()
        return sum(report.models[name].in_flight for report in reports)

    def logged(self, text):
        """The lines of Serve's logs that hold the text."""
        files = Path(self.head.logs, "serve").glob("replica_*.log")
        return [line for file in files for line in file.read_text().splitlines() if text in line]

    def spare(self, node, after=None):
        """Waits for the node's spare worker, and returns its pid."""

        def listed():
            text = kv.get(f"spare/{node}")
            return text and (pid := SpareWorker.model_validate_json(text).pid) != after and pid

        pid = until(listed)
        until(lambda: psutil.Process(pid).cpu_percent(0.3) < 10)  # It has done its imports.
        return pid

    def worker(self, name):
        """The pid of the model's only replica."""
        (replica,) = self.details()["applications"][name]["deployments"]["Replica"]["replicas"]
        return replica["pid"]

    def proxy_process(self):
        """Of the head's proxy actor. With HAProxy, it is that one's parent."""
        actor = self.details()["proxies"][self.head.id]["actor_id"]
        return psutil.Process(ray._private.state.actors(actor)["Pid"])

    def engines(self, name):
        """The engine's pid for each running replica."""
        reports = {r.id: r.report for r in self.view(name).running if r.report}
        return {r: m.pid for r, report in reports.items() for m in report.members[:1] if m.pid}


@contextlib.contextmanager
def traffic(cluster, model, clients=1, pause_s=0.1, **body):
    """Sends requests, which must all succeed, during the block. Yields the replica of each."""
    done, served = threading.Event(), []

    def send():
        mine = cluster.clients(model)
        while not done.wait(pause_s):
            reply = mine.post(TEXT, **{"prompt": "Once", "max_tokens": 4} | body)
            assert reply.status_code == 200, reply.text
            served.append(reply.headers["x-drover-replica"])

    with ThreadPoolExecutor(clients) as pool:
        senders = [pool.submit(send) for _ in range(clients)]
        try:
            yield served
        finally:
            done.set()
    for sender in senders:
        sender.result()


@contextlib.contextmanager
def midstream(cluster, model, tokens, path=CHAT, word="", **body):
    """Runs the block once a stream has begun, and then checks that it ends whole.

    Yields a namespace with the `replica` that began it, and afterwards the `stream`.
    `word` goes into the prompt, for the fake engine.
    """
    text = f"{word} {'Tell a story.' if path == CHAT else 'Once upon a time'}".strip()
    body |= {"messages": user(text)} if path == CHAT else {"prompt": text}
    body |= {"max_tokens": tokens, "ignore_eos": True, "stream_options": {"include_usage": True}}
    with cluster.clients(model).open(path, **body) as response:
        assert response.status_code == 200, response.read()
        events = events_in(response.iter_lines())
        begun = [next(events) for _ in range(4)]
        seen = SimpleNamespace(replica=response.headers["x-drover-replica"])
        yield seen
        times = [time.monotonic()]
        for event in events:
            begun.append(event)
            times.append(time.monotonic())
        seen.stream = Streamed.of(begun)
        seen.longest_gap_s = max(after - before for before, after in pairwise(times))
    assert seen.stream.usage["completion_tokens"] == tokens
    assert seen.stream.finish() == "length"


def counted(tokens):
    """What the fake engine says in that many tokens."""
    return "".join(f"t{n} " for n in range(tokens))
