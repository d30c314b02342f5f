"""The GPUs of this machine, found without an engine, and what keeps any of them from use."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from serve_app.engine.hardware.resources import read_text, sysctl, total_memory

BackEnd = Literal["cuda", "rocm", "vulkan", "metal"]
"""In order of preference."""

SELECTORS: Mapping[BackEnd, tuple[str, ...]] = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "vulkan": ("GGML_VK_VISIBLE_DEVICES",),
    "metal": (),
}
"""The variables that limit which GPUs each back end sees."""

_ROOT = Path("/")
_NVIDIA, _AMD, _INTEL = "10de", "1002", "8086"
# Server display chips and virtual adapters come from other vendors, but for these two of AMD's.
_VENDORS = {_NVIDIA: "NVIDIA", _AMD: "AMD", _INTEL: "Intel"}
_DISPLAY_CHIPS = {(_AMD, "515e"), (_AMD, "4752")}
_VULKAN_DRIVERS = {_AMD: ("radeon", "amd"), _INTEL: ("intel",)}
_LARGE_APU = 8 << 30


@dataclass(frozen=True)
class Gpu:
    name: str
    back_end: BackEnd
    memory: int | None = None
    problem: str = ""
    """Why it cannot be used, with the remedy. Empty if nothing is known to be wrong."""
    integrated: bool = False
    """It shares the CPU's memory and is rarely faster, so it is used only on request."""
    hidden: bool = False
    """Its problem is that a variable leaves it out."""
    uuid: str = ""

    @property
    def obstacle(self) -> str:
        """Why it is left unused, whether by fault or by default."""
        opt_in = (
            "it is integrated, and rarely beats the CPU; set GGML_VK_VISIBLE_DEVICES=0 to use it"
        )
        return self.problem or (opt_in if self.integrated else "")


def find_gpus(environ: Mapping[str, str] = os.environ) -> list[Gpu]:
    """Every GPU, whether it can be used or not."""
    if sys.platform == "darwin":
        if platform.machine() != "arm64":
            return []
        return [Gpu(sysctl("machdep.cpu.brand_string") or "Apple GPU", "metal", total_memory())]
    # llama.cpp ignores a software device unless its variable names one.
    if _numbers(environ.get("GGML_VK_VISIBLE_DEVICES", "")):
        chosen = _chosen_vulkan_drivers(environ)
        if chosen and all(path.name.startswith("lvp_icd") for path in chosen):
            return [Gpu("lavapipe (Vulkan on the CPU)", "vulkan")]
    cards = list(_cards())
    gpus = _nvidia([card for card in cards if _id(card, "vendor") == _NVIDIA])
    gpus += [_other(card, environ) for card in cards if _id(card, "vendor") != _NVIDIA]
    return [
        gpu
        for back_end in get_args(BackEnd)
        for gpu in _select([gpu for gpu in gpus if gpu.back_end == back_end], back_end, environ)
    ]


def unhidden(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment without variables that hide every GPU, as Ray's do from some workers."""
    names = {name for group in SELECTORS.values() for name in group}
    return {k: v for k, v in environ.items() if k not in names or _numbers(v)}


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver runs."""
    match = re.search(r"CUDA (?:UMD )?Version *: *(\d+)\.(\d+)", _nvidia_smi())
    return (int(match[1]), int(match[2])) if match else None


def _cards() -> Iterator[Path]:
    for card in sorted(_ROOT.glob("sys/bus/pci/devices/*")):
        kind, vendor = _id(card, "class"), _id(card, "vendor")
        # AMD's Instinct cards are classed as accelerators.
        is_gpu = kind.startswith("03") or (kind.startswith("12") and vendor == _AMD)
        given_to_a_vm = _driver(card) == "vfio-pci"
        known = vendor in _VENDORS and (vendor, _id(card, "device")) not in _DISPLAY_CHIPS
        if is_gpu and known and not given_to_a_vm:
            yield card


def _nvidia(cards: Sequence[Path]) -> list[Gpu]:
    # WSL and some sandboxes have a working driver and show no card.
    output = _nvidia_smi("--query-gpu=uuid,memory.total,name", "--format=csv,noheader,nounits")
    if rows := re.findall(r"(?m)^(GPU-[^,]*), ([^,]*), (.+)$", output):
        return [
            Gpu(name, "cuda", int(mib) << 20 if mib.isdigit() else None, uuid=uuid)
            for uuid, mib, name in rows
        ]
    if "version mismatch" in output:
        problem = (
            "the NVIDIA driver and its libraries are of different versions, as after an update; "
            "restart the machine"
        )
        return [Gpu(name, "cuda", problem=problem) for name in _names(cards) or ["NVIDIA GPU"]]
    gpus = []
    for card, name in zip(cards, _names(cards), strict=True):
        if _driver(card) != "nvidia":
            problem = "NVIDIA's driver is not loaded; install it and restart the machine"
        else:
            problem = _no_access("dev/nvidiactl", "--gpus all")
        if output and not problem:
            problem = f"nvidia-smi says {output.splitlines()[0]!r}; repair the driver"
        gpus.append(Gpu(name, "cuda", problem=problem))
    return gpus


def _nvidia_smi(*args: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *args], capture_output=True, timeout=30)
    except subprocess.TimeoutExpired:
        return "no answer in 30 s"
    except OSError:
        return ""
    return (done.stdout + done.stderr).decode(errors="replace").strip()


def _other(card: Path, environ: Mapping[str, str]) -> Gpu:
    """An AMD or Intel GPU."""
    amd = _id(card, "vendor") == _AMD
    size = read_text(card / "mem_info_vram_total")
    memory = int(size) if size.isdigit() else None
    if amd:  # Only an APU has a north bridge, whose voltage is in1.
        integrated = any(card.glob("hwmon/*/in1_input")) and (memory or 0) < _LARGE_APU
    else:
        integrated = card.name.split(":")[1] == "00"
    gpu = Gpu(_names([card])[0], "vulkan", memory, integrated=integrated)
    if not (nodes := sorted(card.glob("drm/renderD*"))):
        driver = "amdgpu" if amd else "i915 or xe"
        return replace(gpu, problem=f"no kernel driver has taken it; install or load {driver}")
    flags = "--device /dev/kfd --device /dev/dri" if amd else "--device /dev/dri"
    denied = _no_access(f"dev/dri/{nodes[0].name}", flags)
    drivers = _chosen_vulkan_drivers(environ) or _vulkan_drivers(environ)
    has_vulkan = any(p.name.startswith(_VULKAN_DRIVERS[_id(card, "vendor")]) for p in drivers)
    if amd and not integrated and _has_rocm(environ):
        problem = denied or _no_access("dev/kfd", flags)
        if not problem or denied or not has_vulkan:
            return replace(gpu, back_end="rocm", problem=problem)
    absent = "it has no Vulkan driver; install mesa-vulkan-drivers" + (", or ROCm" if amd else "")
    return replace(gpu, problem=denied or ("" if has_vulkan else absent))


def _has_rocm(environ: Mapping[str, str]) -> bool:
    own = environ.get("ROCM_PATH", "/opt/rocm").strip("/")
    folders = (_ROOT / own / "lib", _ROOT / "usr/lib64", *_ROOT.glob("usr/lib/*-linux-gnu"))
    return any(any(folder.glob("libamdhip64.so*")) for folder in folders)


def _chosen_vulkan_drivers(environ: Mapping[str, str]) -> list[Path]:
    files = environ.get("VK_DRIVER_FILES") or environ.get("VK_ICD_FILENAMES") or ""
    return [Path(name) for name in files.split(os.pathsep) if os.path.isfile(name)]  # noqa: PTH113


def _vulkan_drivers(environ: Mapping[str, str]) -> list[Path]:
    shared = environ.get("XDG_DATA_DIRS", "").split(os.pathsep)
    folders = ("etc", "usr/share", "usr/local/share", "run/opengl-driver/share", *shared)
    return [p for name in folders for p in (_ROOT / name.strip("/")).glob("vulkan/icd.d/*.json")]


def _no_access(node: str, docker_flags: str) -> str:
    if not (_ROOT / node).exists():
        return f"/{node} is missing, as in a container started without GPUs; add {docker_flags}"
    if not os.access(_ROOT / node, os.R_OK | os.W_OK):
        return f"this user has no permission on /{node}; join its group (render or video)"
    return ""


def _select(gpus: list[Gpu], back_end: BackEnd, environ: Mapping[str, str]) -> list[Gpu]:
    """Mark the GPUs that a variable leaves out."""
    if not (name := next((n for n in SELECTORS[back_end] if n in environ), None)):
        return gpus
    wanted = _numbers(environ[name])

    def unnamed(index: int) -> bool:
        return not any(word == str(index) or gpus[index].uuid.startswith(word) for word in wanted)

    # A name that matches nothing here, such as a MIG device's, still stands for some GPU.
    shown = sorted(range(len(gpus)), key=unnamed)[: len(wanted)]
    problem = f"it is hidden by {name}={environ[name]!r}; unset that variable"
    return [
        replace(gpu, integrated=False)
        if index in shown
        else replace(gpu, problem=gpu.problem or problem, hidden=not gpu.problem)
        for index, gpu in enumerate(gpus)
    ]


def _numbers(value: str) -> list[str]:
    return [word for word in map(str.strip, value.split(",")) if word not in ("", "-1")]


def _names(cards: Sequence[Path]) -> list[str]:
    if not cards:
        return []
    known = read_text(_ROOT / "usr/share/misc/pci.ids") or read_text(
        _ROOT / "usr/share/hwdata/pci.ids"
    )
    names = []
    for card in cards:
        vendor, device = _id(card, "vendor"), _id(card, "device")
        match = re.search(rf"(?m)^{vendor}  .*\n(?:[\t#].*\n)*?\t{device}  (.*)", known)
        names.append(f"{_VENDORS[vendor]} {match[1] if match else f'GPU at {card.name}'}")
    return names


def _id(card: Path, name: str) -> str:
    return read_text(card / name).removeprefix("0x")


def _driver(card: Path) -> str:
    return (card / "driver").resolve().name
