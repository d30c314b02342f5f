"""A stand-in for llama.cpp's releases, and for the cards and drivers that choose among them."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from serve_app.engine.hardware import gpus
from tests.support.installs import ESTIMATOR, pack, program, server_script, sha256

VARIANTS = (
    *("ubuntu-x64", "ubuntu-arm64", "ubuntu-vulkan-x64", "ubuntu-rocm-10.0-x64", "macos-arm64"),
    *("ubuntu-cuda-12.8-x64", "ubuntu-cuda-13.4-x64", "ubuntu-sycl-fp16-x64"),
)


class Releases:
    def __init__(self, folder):
        self.folder, self.releases, self.requests = folder, {}, []

    def publish(self, number, variants=VARIANTS, script=None):
        """Each program gives its variant as its commit. Returns the assets by name."""
        tag, assets = f"b{number}", []
        for variant in variants:
            name = f"llama-{tag}-bin-{variant}.tar.gz"
            text = script or server_script(f"0.7.0 (build {number}, commit {variant})")
            files = {f"llama-{tag}/llama-server": text, f"llama-{tag}/llama-fit-params": ESTIMATOR}
            assets.append(self._asset(name, files))
            if "cuda" in variant:
                assets.append(self._asset(f"cudart-{name}", {"cudart/libcudart.so.12": variant}))
        self.releases[tag] = {"tag_name": tag, "assets": assets}
        return {asset["name"]: asset for asset in assets}

    def body(self, path):
        if path == "/releases":
            return json.dumps(
                [{"tag_name": "v0.7.0", "assets": []}, *self.releases.values()]
            ).encode()
        if release := self.releases.get(path.removeprefix("/releases/tags/")):
            return json.dumps(release).encode()
        file = self.folder / path.rpartition("/")[2]
        return file.read_bytes() if file.is_file() else None

    def _asset(self, name, files):
        file = pack(self.folder / name, files)
        return {
            "name": name,
            "browser_download_url": f"/download/{name}",
            "size": file.stat().st_size,
            "digest": f"sha256:{sha256(file)}",
        }


@contextmanager
def release_server(monkeypatch, folder):
    folder.mkdir()
    releases = Releases(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            releases.requests.append(self.path)
            if (body := releases.body(self.path)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/releases"
        monkeypatch.setenv("DROVER_LLAMA_RELEASES", url)
        try:
            yield releases
        finally:
            server.shutdown()


class Machine:
    """A Linux machine with no GPU until a test fits one."""

    def __init__(self, monkeypatch, root):
        self.root = root
        monkeypatch.setattr(gpus, "_ROOT", root)
        self.nvidia_smi("exit 9")
        monkeypatch.setenv("PATH", str(root / "bin"), prepend=os.pathsep)
        selectors = {name for names in gpus.SELECTORS.values() for name in names}
        for name in (*selectors, "VK_ICD_FILENAMES", "VK_DRIVER_FILES", "ROCM_PATH"):
            monkeypatch.delenv(name, raising=False)

    def write(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        return self.root / name

    def card(self, vendor, *, at="0000:01:00.0", kind="030000", device="1234", driver=None):
        folder = f"sys/bus/pci/devices/{at}"
        for name, value in (("vendor", vendor), ("class", kind), ("device", device)):
            self.write(f"{folder}/{name}", f"0x{value}\n")
        if driver:
            (self.root / folder / "driver").symlink_to(f"../../drivers/{driver}")
            self.write(f"{folder}/drm/renderD128")
        return folder

    def nvidia_smi(self, script):
        program(self.root / "bin/nvidia-smi", f"#!/bin/sh\n{script}\n")

    def nvidia(self, cuda="12.9", count=1):
        rows = "; ".join(f"echo 'GPU-{n}a, 24576, NVIDIA L{n}'" for n in range(count))
        self.nvidia_smi(f'if [ -z "$1" ]; then echo "| CUDA Version: {cuda} |"; else {rows}; fi')

    def amd(self, *, rocm=False):
        folder = self.card("1002", at="0000:03:00.0", driver="amdgpu")
        self.write(f"{folder}/mem_info_vram_total", str(16 << 30))
        for name in ("dev/kfd", "dev/dri/renderD128", "usr/share/vulkan/icd.d/radeon_icd.json"):
            self.write(name)
        if rocm:
            self.write("opt/rocm/lib/libamdhip64.so.7")
        return folder
