"""A build's GPU back ends, and the system libraries that it needs and this machine lacks."""

import re
from pathlib import Path

from serve_app.engine.build.binary import library_env, tool_env
from serve_app.engine.build.commands import run
from serve_app.errors import EngineError

GPU_BACK_END = re.compile(r"ggml-(cuda|hip|vulkan|sycl|musa|cann|opencl|metal)")


def gpu_libraries(server: Path) -> list[Path]:
    """The GPU back ends that lie with the program. A static build shows none."""
    folder = server.resolve().parent
    found = (*folder.glob("libggml-*"), *folder.parent.glob("lib/libggml-*"))
    return sorted({path.resolve() for path in found if GPU_BACK_END.search(path.name)})


def missing_libraries(server: Path) -> str:
    """What to install, as a clause. Empty if nothing is known to be missing."""
    # ggml passes over a back end that fails to load without a word.
    env = tool_env(library_env(server)) | {"LC_ALL": "C"}
    missing: set[str] = set()
    for file in (server, *gpu_libraries(server)):
        try:
            listing = run(["ldd", file], "ldd", env=env)
        except EngineError as error:
            listing = error.message
        missing.update(re.findall(r"(\S+) => not found", listing))
        missing.update(re.findall(r"version `(\S+)' not found", listing))
    return f"it needs {', '.join(sorted(missing))}, which this system lacks" if missing else ""
