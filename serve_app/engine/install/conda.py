"""conda-forge's llama.cpp, installed by py-rattler with no conda on the machine."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

from serve_app.engine.install.folder import Contents, NotNewer, Report
from serve_app.errors import EngineError

CHANNEL = "conda-forge"
# Left to itself, the solver takes the CUDA build on any Linux host that has a driver.
# The CPU build also has the Vulkan back end.
_CPU_SPEC = "llama.cpp * cpu*" if sys.platform == "linux" else "llama.cpp"


def install(
    target: Path, scratch: Path, report: Report, *, home: Path, cuda: bool, above: int = 0
) -> Contents:
    """Install into `target` a prefix that will be renamed to `home`, of a build after `above`."""
    system = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    if cuda and not any(item.into_generic().name.normalized == "__cuda" for item in system):
        raise EngineError(
            "this node has no NVIDIA driver, which the managed GPU engine needs; install one, "
            "or set DROVER_LLAMA_SERVER to a llama-server built for this GPU"
        )

    async def solve_and_install() -> dict[str, str]:
        records = await rattler.solve(
            [CHANNEL],
            ["llama.cpp * cuda*" if cuda else _CPU_SPEC],
            gateway=rattler.Gateway(cache_dir=scratch / "index"),
            virtual_packages=system,
        )
        version = next(str(r.version) for r in records if r.name.normalized == "llama.cpp")
        if version.isdigit() and int(version) <= above:
            raise NotNewer(f"conda-forge's newest build is {version}")
        megabytes = sum(record.size or 0 for record in records) / 1e6
        report(f"Downloading conda-forge's llama.cpp ({megabytes:.0f} MB)")
        await rattler.install(
            records,
            target,
            cache_dir=scratch / "packages",
            alternative_target_prefix=home,
            execute_link_scripts=False,
            show_progress=False,
        )
        return {record.name.normalized: f"{record.version} {record.build}" for record in records}

    try:
        # On its own thread, since the caller's may already run an event loop.
        with ThreadPoolExecutor(1) as pool:
            versions = pool.submit(lambda: asyncio.run(solve_and_install())).result()
    except NotNewer:
        raise
    except Exception as error:  # py-rattler's errors share no base class.
        raise EngineError(f"conda-forge's llama.cpp could not be installed: {error}") from None
    return Contents("conda-forge", target / "bin/llama-server", versions)
