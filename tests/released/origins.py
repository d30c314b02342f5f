"""Loopback stand-ins for the Hub and the web server that the models in `v1/` came from."""

from contextlib import contextmanager
from pathlib import PurePosixPath

from huggingface_hub import constants

from tests.support.hub import Hub, LoopbackServer


class Proxy(LoopbackServer):
    """Answers for `models.invalid`, so that a stored URL need not name a port."""

    def __init__(self, sources):
        super().__init__()
        self._sources = sources

    def answer(self, request):
        name = PurePosixPath(request.path.partition("?")[0]).name
        return 200, {"ETag": '"one"'}, (self._sources / name).read_bytes()


@contextmanager
def online(folder, monkeypatch):
    sources = folder / "sources"
    with Hub() as hub, Proxy(sources) as proxy:
        checkpoint = sorted(path for path in (sources / "bert").rglob("*") if path.is_file())
        hub.publish("Acme/Bert", {str(p.relative_to(sources / "bert")): p for p in checkpoint})
        small = sources / "small.gguf"
        hub.publish("Acme/Chat", {"chat-Q4_K_M.gguf": small, "chat-Q8_0.gguf": small})
        hub.publish("Acme/Chat", {"next-Q8_0.gguf": small}, branch="next")
        monkeypatch.delenv("no_proxy")
        for name, value in {**hub.env(folder / "hub"), "http_proxy": proxy.url}.items():
            monkeypatch.setenv(name, value)
        # The library read these from the environment when it was imported.
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
        yield hub, proxy
