"""One llama.cpp build: how to run it, and what it says that it can do."""

import errno
import hashlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.config.temp_folder import is_full, temporary_folder
from serve_app.engine.build.commands import run
from serve_app.engine.build.records import cached_probe
from serve_app.engine.hardware.resources import cpu_flags
from serve_app.errors import EngineError

TOOLS = ("llama-server", "llama-quantize", "llama-gguf-split", "llama-bench", "llama-fit-params")
RPC_NAMES = ("ggml-rpc-server", "rpc-server", "llama-rpc-server")
OLDEST_BUILD = 6441
"""The oldest that is known to work."""
_NEWEST_FAILING_BUILD = 5649
# Builds from a shallow clone, and older ones of conda-forge's, report a small number that is not
# llama.cpp's. No program named llama-server is really older than this.
_LEAST_REAL_BUILD = 3000
_MIB = 1 << 20
_INTEGRATED = re.compile(
    r"Intel.*\b(U?HD|Iris)\b|(Intel\(R\)|Arc\(tm\)|Radeon(\(TM\))?) Graphics|Radeon \d{3}M\b", re.I
)
_FEATURES_TIMEOUT_S = 60
# The kernel's name for a vector unit, llama.cpp's name, and the one that people know.
_VECTOR_UNITS = (
    ("avx", "AVX", "AVX"),
    ("avx2", "AVX2", "AVX2"),
    ("avx512bw", "AVX512", "AVX-512"),
    ("asimd", "NEON", "NEON"),
    ("asimddp", "DOTPROD", "dot product"),
    ("i8mm", "MATMUL_INT8", "int8 matrix"),
)


@dataclass(frozen=True)
class Binary:
    path: Path
    origin: str
    """Where it was found, such as PATH or debian."""
    build: str
    """The version that it reports, which is the same wherever the build is copied."""
    flags: Mapping[str, frozenset[str]] = field(repr=False, hash=False)
    """Each flag that it has, with every form of that option: short, long and negated."""
    help: str = field(repr=False)
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What to add to the environment of this build's programs."""

    def tool(self, name: str) -> Path:
        """Another program of the same build."""
        real = self.path.resolve().parent
        # A system-wide Debian package keeps the RPC server out of PATH.
        folders = (real, self.path.parent, *real.parent.glob("libexec/*/llama/bin"))
        for folder in folders:
            for spelling in RPC_NAMES if name in RPC_NAMES else (name,):
                if (folder / spelling).is_file() and os.access(folder / spelling, os.X_OK):
                    return folder / spelling
        option = " (-DGGML_RPC=ON)" if name in RPC_NAMES else ""
        raise EngineError(
            f"the llama.cpp build at {self.path} ({self.origin}) has no {name}; set "
            f"DROVER_LLAMA_SERVER to a build that has it{option}, such as Debian's or one of "
            "llama.cpp's release archives"
        )


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    total_bytes: int
    free_bytes: int


def probe(path: Path, origin: str) -> Binary:
    """Describe the llama-server at `path`, running it only if that has not been done before."""
    path = path.absolute()
    if not path.is_file():
        raise EngineError(f"{path} ({origin}) is not a file; name a llama-server binary")
    if not os.access(path, os.X_OK):
        raise EngineError(f"{path} ({origin}) is not executable; run chmod +x on it")
    try:
        build = cached_probe(path, "build", lambda: read_version(path))
        text = cached_probe(path, "help", lambda: run_with_flag(path, "--help"))
    except EngineError as error:
        raise EngineError(
            f"{error.message}\nThis engine came from {origin}. Repair it, or set "
            "DROVER_LLAMA_SERVER to a llama-server built for this machine."
        ) from None
    flags = parse_flags(text)
    if "unknown" in build:  # Built outside git: the flags are all that tells versions apart.
        build += " " + hashlib.sha256(" ".join(sorted(flags)).encode()).hexdigest()[:8]
    return Binary(path, origin, build, flags, text, library_env(path))


def read_version(path: Path) -> str:
    """Run the program, which proves that it works here, and return the version it prints."""
    output = run_with_flag(path, "--version")
    if match := re.search(r"(?m)^version: *(\S.*?)\s*$", output):
        return match[1]
    raise EngineError(f"{path} is not llama-server: --version printed {output.strip()[:200]!r}")


def build_number(build: str) -> int | None:
    """The number in "9222 (...)" or "0.7.0 (build 11669, ...)", unless it cannot be a true one."""
    match = re.search(r"\(build (\d+)", build) or re.match(r"b?(\d+)(?![\d.])", build)
    return int(match[1]) if match and int(match[1]) >= _LEAST_REAL_BUILD else None


def too_old(binary: Binary) -> bool:
    """Whether it is known not to start with the flags that Drover gives every engine."""
    # Many builds report no true number. In those that fail, --log-colors takes no value yet.
    no_value = re.search(r"(?m)^--log-colors +Enable colored logging", binary.help)
    return bool(no_value) or (build_number(binary.build) or OLDEST_BUILD) <= _NEWEST_FAILING_BUILD


def library_env(path: Path) -> dict[str, str]:
    """Variables that let a build find libraries beside it, as llama.cpp's releases have them."""
    folder = path.resolve().parent
    if not any(folder.glob("libllama*")) and not any(folder.glob("libggml*")):
        return {}
    name = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    return {name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))}


def parse_flags(text: str) -> Mapping[str, frozenset[str]]:
    """Each flag that starts an entry of --help, with all the spellings in that entry."""
    flag = r"--?[A-Za-z][\w.-]*"
    # Lines that are indented further continue a description, which may mention other flags.
    heads = re.findall(rf"(?m)^[ \t]{{0,8}}({flag}(?:,[ \t]*{flag})*)", text)
    entries = [frozenset(re.split(r",\s*", head)) for head in heads]
    return {name: entry for entry in entries for name in entry}


def devices(binary: Binary, env: Mapping[str, str]) -> list[Device]:
    """The GPUs that the build finds when `env` is added to the environment."""
    argv = [str(binary.path), "--list-devices"]
    found = parse_devices(run(argv, " ".join(argv), env=tool_env({**env, **binary.env})))
    return found if "GGML_VK_VISIBLE_DEVICES" in env else without_integrated(found)


def without_integrated(found: list[Device]) -> list[Device]:
    """Vulkan lists a processor's own graphics beside the cards, and only its name tells."""
    return [device for device in found if not _INTEGRATED.search(device.description)] or found


def parse_devices(text: str) -> list[Device]:
    rows = re.findall(r"(?m)^\s*(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", text)
    return [
        Device(name, description, int(total) * _MIB, int(free) * _MIB)
        for name, description, total, free in rows
        if int(total) and not name.startswith(("CPU", "BLAS", "RPC"))
    ]


def cpu_features(binary: Binary) -> frozenset[str]:
    """The features that the build uses on this CPU, by llama.cpp's names. Empty if unknown."""
    question = f"features on {sorted(cpu_flags())}"
    try:
        return parse_features(cached_probe(binary.path, question, lambda: _system_info(binary)))
    except (OSError, EngineError):
        return frozenset()


def parse_features(system_info: str) -> frozenset[str]:
    features, back_end = set(), "CPU"  # Older builds label no back end.
    for item in system_info.split("|")[1:]:
        label, _, setting = item.rpartition(" : ")
        back_end = label.strip() or back_end
        name, _, value = (part.strip() for part in setting.partition("="))
        if back_end == "CPU" and value not in {"", "0"}:
            features.add(name)
    return frozenset(features)


def unused_vector_units(host_flags: Set[str], features: Set[str]) -> list[str]:
    return [
        label
        for flag, feature, label in _VECTOR_UNITS
        if features and flag in host_flags and feature not in features
    ]


def vector_warning(binary: Binary) -> str | None:
    if not (unused := unused_vector_units(cpu_flags(), cpu_features(binary))):
        return None
    return (
        f"llama-server at {binary.path} ({binary.origin}) leaves this CPU's vector units unused "
        f"({', '.join(unused)}), so it runs slower than it could. Set DROVER_LLAMA_SERVER to one "
        "of llama.cpp's release archives, or to a build made for this CPU."
    )


def _system_info(binary: Binary) -> str:
    """llama-server names its features only as it starts, so start it with no model to load."""
    # The names are relative because a socket's path must be short.
    argv = [str(binary.path), "-m", "absent.gguf", "--host", "./probe.sock"]
    argv += ["--verbose"] if "--verbose" in binary.flags else []
    deadline = time.monotonic() + _FEATURES_TIMEOUT_S
    with temporary_folder("drover-probe-", "a probe of the engine", EngineError) as folder:
        if is_full(folder):  # The log would be empty, and that answer would be kept.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        log, socket = folder / "log", folder / "probe.sock"
        with log.open("wb") as output:
            process = subprocess.Popen(
                argv,
                cwd=folder,
                env=tool_env(binary.env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            while time.monotonic() < deadline:
                # The line is logged before the socket opens, but may reach the file a little later.
                if socket.exists():
                    deadline = min(deadline, time.monotonic() + 0.25)
                ended = process.poll() is not None
                found = re.search(r"system_info: (.*)\n", log.read_text(errors="replace"))
                if found or ended:
                    return found[1] if found else ""
                time.sleep(0.005)
            if socket.exists():
                return ""
            raise TimeoutError
        finally:
            process.kill()
            process.wait()


def run_with_flag(path: Path, flag: str) -> str:
    return run([path, flag], f"{path} {flag}", env=tool_env(library_env(path)))


def tool_env(extra: Mapping[str, str]) -> dict[str, str]:
    # LLAMA_ARG_* variables act as flags, and one could make a probe download a model.
    # The user's llama.cpp/config.ini acts in the same way.
    merged = {**os.environ, **extra, "XDG_CONFIG_HOME": os.devnull}
    return {name: value for name, value in merged.items() if not name.startswith("LLAMA_ARG_")}
