"""A cluster whose nodes have their own addresses and caches, behind a company's web proxy."""

import itertools
from contextlib import chdir
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from serve_app.config.home import drover_home
from tests.support import assets
from tests.support.cluster import Cluster, model_app
from tests.support.hub import LoopbackServer

FILES = "http://models.invalid"


class WebProxy(LoopbackServer):
    """The only way to the models' files."""

    def __init__(self, host):
        super().__init__(host)
        self.files = {"/chat.gguf": assets.CHAT, "/embed.gguf": assets.EMBED}

    def answer(self, request):
        if request.path.startswith(FILES) and (name := self.files.get(urlsplit(request.path).path)):
            return 200, {"ETag": '"1"'}, assets.gguf(name).read_bytes()
        return 502, {}, b""

    def variables(self):
        names = ("http_proxy", "https_proxy", "all_proxy")
        return dict.fromkeys((*names, *map(str.upper, names)), self.url) | {"no_proxy": ""}


def fetched_app(name, file="chat", **args):
    return model_app(name, source=f"{FILES}/{file}.gguf", **args)


class NetworkedCluster(Cluster):
    def __init__(self, folder, network, env=None, **head):
        self.network, self.machines, self._homes = network, {}, itertools.count()
        self.folder, self.proxy = Path(folder), WebProxy(network.address)
        env = self.proxy.variables() | self._own_home() | (env or {})
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "HF_HUB_OFFLINE": "0"}
        super().__init__(folder, haproxy=True, env=env, node_ip_address=network.address, **head)
        self.host, self.proxy_location = "0.0.0.0", "EveryNode"
        self._stack.enter_context(self.proxy)
        self._stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True))

    def __enter__(self):
        # Workers search their driver's folder first, and would find this release there.
        with chdir(self.folder):
            return super().__enter__()

    def add_node(self, role, **settings):
        machine, add = self.network.machine(), super().add_node
        node = machine.run(add, role, self._own_home(), node_ip_address=machine.address, **settings)
        self.machines[node.wait().id] = machine
        return node

    def machine_of(self, model, replica):
        return self.machines[next(r.node for r in self.view(model).replicas if r.id == replica)]

    def _own_home(self):
        """It has the engine, as an image would, and no model."""
        home = self.folder / f"home{next(self._homes)}"
        home.mkdir()
        (home / "engines").symlink_to(drover_home() / "engines")
        return {"DROVER_HOME": str(home)}
