"""llama.cpp's official release archives, chosen and checked by their release's metadata."""

import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urljoin

from pydantic import BaseModel, TypeAdapter, ValidationError

from serve_app.config.checksum import sha256_of
from serve_app.config.paths import redacted
from serve_app.config.variables import variable
from serve_app.engine.build.binary import library_env, parse_devices, read_version, tool_env
from serve_app.engine.build.commands import run
from serve_app.engine.build.libraries import missing_libraries
from serve_app.engine.hardware.gpus import cuda_version, unhidden
from serve_app.engine.install import archive
from serve_app.engine.install.folder import Contents, NotNewer, Report
from serve_app.errors import EngineError

PINNED = "b11683"
_VARIABLE = "DROVER_LLAMA_RELEASES"
_RELEASES = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}


class Asset(BaseModel):
    name: str
    browser_download_url: str
    size: int = 0
    digest: str | None = None


class Release(BaseModel):
    tag_name: str
    assets: list[Asset]

    @property
    def number(self) -> int:
        """0 for a version such as v0.7.0, which has no programs."""
        return int(self.tag_name[1:]) if re.fullmatch(r"b\d+", self.tag_name) else 0


def install(target: Path, scratch: Path, report: Report, back_end: str, above: int) -> Contents:
    """Install the pinned build or, given `above`, the newest that is later than that."""
    driver = cuda_version() if back_end == "cuda" else None
    if back_end == "cuda" and not driver:
        raise EngineError("nvidia-smi finds no NVIDIA driver on this node")
    url = (variable(_VARIABLE) or _RELEASES).rstrip("/") + ("" if above else f"/tags/{PINNED}")
    # The newest release may still be getting its archives.
    releases = sorted(_releases(url, scratch), key=lambda release: -release.number)
    offers = ((release, choose_assets(release, back_end, driver)) for release in releases)
    if not (offer := next((offer for offer in offers if offer[1]), None)):
        cuda = f" with a driver for CUDA {driver[0]}.{driver[1]}" if driver else ""
        raise EngineError(
            f"there is no {back_end} archive for {sys.platform} on {platform.machine()}{cuda}"
        )
    release, (main, *runtime) = offer
    if release.number <= above:
        raise NotNewer(f"llama.cpp's newest official build is {release.number}")

    _fetch(main, url, target, scratch, report)
    server = archive.find_server(target, main.name)
    _require_start(server)  # Before the far larger runtime is fetched.
    for asset in runtime:
        _fetch(asset, url, scratch / "runtime", scratch, report)
        for library in list((scratch / "runtime").rglob("*.so*")):
            library.replace(server.parent / library.name)
    if back_end != "cpu":
        _require_gpu(server)
    return Contents("release", server, {a.name: a.digest or "" for a in (main, *runtime)})


def choose_assets(release: Release, back_end: str, driver: tuple[int, int] | None) -> list[Asset]:
    """The archive for this system, then the CUDA runtime's if it needs one. Empty if none fits."""
    system = "macos" if sys.platform == "darwin" else "ubuntu"
    architecture = _ARCHITECTURES.get(platform.machine(), platform.machine())
    variant = "" if back_end == "cpu" else f"-{back_end}"
    pattern = rf"llama-b\d+-bin-{system}{variant}(?:-(\d+(?:\.\d+)*))?-{architecture}\.tar\.gz"
    by_name = {asset.name: asset for asset in release.assets}
    fitting: dict[Sequence[int], list[Asset]] = {}
    for name, asset in by_name.items():
        if match := re.fullmatch(pattern, name):
            version = tuple(map(int, re.findall(r"\d+", match[1] or "")))
            if back_end != "cuda":
                fitting[version] = [asset]
            # A driver cannot compile the kernels of a later CUDA than its own.
            elif driver and version[:2] <= driver and (runtime := by_name.get(f"cudart-{name}")):
                fitting[version] = [asset, runtime]
    return fitting[max(fitting, key=tuple)] if fitting else []


def _releases(url: str, scratch: Path) -> list[Release]:
    if not re.match(r"(?i)https?://[^\[\]/]+|https?://\[[\da-f:]+\]", url):
        raise EngineError(f"{_VARIABLE} must be an http or https URL, or off")
    text = archive.download(url, scratch / "metadata", _VARIABLE).read_bytes()
    try:
        found = TypeAdapter[Release | list[Release]](Release | list[Release]).validate_json(text)
    except ValidationError:
        raise EngineError(
            f"{redacted(url)} does not describe a release; check {_VARIABLE}"
        ) from None
    return found if isinstance(found, list) else [found]


def _fetch(asset: Asset, base: str, target: Path, scratch: Path, report: Report) -> None:
    if not asset.digest:
        raise EngineError(f"the release gives no SHA-256 for {asset.name}")
    report(f"Downloading {asset.name} ({asset.size / 1e6:.0f} MB)")
    url = urljoin(base, asset.browser_download_url)
    file = archive.download(url, scratch / "archive", _VARIABLE)
    if (actual := f"sha256:{sha256_of(file)}") != asset.digest.lower():
        raise EngineError(f"{asset.name} has {actual}, but its release gives {asset.digest}")
    target.mkdir(exist_ok=True)
    archive.unpack(file, target, asset.name)


def _require_start(server: Path) -> None:
    try:
        read_version(server)
    except EngineError as error:
        raise EngineError(f"it does not run here: {missing_libraries(server) or error}") from None


def _require_gpu(server: Path) -> None:
    env = unhidden(tool_env(library_env(server)))
    if not parse_devices(run([server, "--list-devices"], "listing its devices", env=env)):
        why = missing_libraries(server) or "it lists no device"
        raise EngineError(f"its GPU back end does not load: {why}")
