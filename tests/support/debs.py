"""Packages of the host's own Debian release, unpacked without root."""

import platform
import shutil
import sys
import tempfile
from pathlib import Path

from serve_app.engine.build.commands import run
from serve_app.engine.install.apt import PrivateApt, debian_mirrors, system_sources
from serve_app.engine.install.debian import KEYRING


def host_tag():
    """They lean on the host's libraries, so each release of the host has its own."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "unknown")
    return f"{release}-{platform.machine()}"


def unpack(packages, root):
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    mirrors = debian_mirrors(system_sources(), release)
    if not mirrors:
        sys.exit(f"This system's apt sources name no Debian mirror. Install {packages[0]}.")
    with tempfile.TemporaryDirectory(prefix="drover-apt-") as name:
        Path(name).chmod(0o755)
        apt = PrivateApt(Path(name), mirrors[0], release, KEYRING)
        # Told what the host has, apt fetches only what it lacks.
        shutil.copyfile("/var/lib/dpkg/status", Path(name) / "status")
        apt.update()
        for deb in apt.download(packages):
            run(["dpkg-deb", "--extract", deb, root], f"unpacking {deb.name}")
