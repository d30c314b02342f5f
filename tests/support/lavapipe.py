"""A GPU for any Debian machine: lavapipe, Mesa's Vulkan driver that computes on the CPU.

Debian 12's has a fixed 2 GiB. Newer ones report the machine's free memory, which keeps changing.
"""

import json
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from serve_app.config.home import drover_home
from tests.support import debs

_DRIVER = "usr/share/vulkan/icd.d/lvp_icd*.json"


def environment():
    """The variables under which a Vulkan build of llama.cpp sees one GPU."""
    root = Path("/") if any(Path("/").glob(_DRIVER)) else _unpacked()
    return {
        "VK_ICD_FILENAMES": str(max(root.glob(_DRIVER))),
        "LD_LIBRARY_PATH": ":".join(map(str, root.glob("usr/lib/*-linux-gnu*"))),
        # llama.cpp leaves out a device that is really a CPU, unless it is named.
        "GGML_VK_VISIBLE_DEVICES": "0",
    }


def _unpacked():
    target = drover_home() / "test-lavapipe" / f"v2-{debs.host_tag()}"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / "lock"):
        if not target.exists():
            print("Downloading Debian's lavapipe", file=sys.stderr)
            partial = target.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            debs.unpack(["mesa-vulkan-drivers"], partial)
            (file,) = partial.glob(_DRIVER)
            driver = json.loads(file.read_text())
            driver["ICD"]["library_path"] = Path(driver["ICD"]["library_path"]).name
            file.write_text(json.dumps(driver))
            partial.rename(target)
    return target
