"""A GPU for any Linux machine: lavapipe, Mesa's Vulkan driver that computes on the CPU."""

import asyncio
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from serve_app.config.home import drover_home


def environment():
    """The variables under which a Vulkan build of llama.cpp sees one GPU."""
    (driver,) = _installed().glob("share/vulkan/icd.d/lvp_icd*.json")
    # llama.cpp leaves out a device that is really a CPU, unless it is named.
    return {"VK_ICD_FILENAMES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}


def _installed():
    target = drover_home() / "test-lavapipe" / "v1"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / "lock"):
            if not target.exists():
                print("Downloading conda-forge's lavapipe", file=sys.stderr)
                partial = target.with_name("partial")
                shutil.rmtree(partial, ignore_errors=True)
                # On its own thread, since the caller's may already run an event loop.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, _install(partial, target)).result()
                partial.rename(target)
    return target


async def _install(partial, target):
    import rattler

    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        records = await rattler.solve(
            ["conda-forge"],
            ["mesa-lavapipe"],
            gateway=rattler.Gateway(cache_dir=Path(scratch) / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            partial,
            cache_dir=Path(scratch) / "packages",
            alternative_target_prefix=target,
            execute_link_scripts=False,
            show_progress=False,
        )
