"""Chromium for the tests: the one on PATH, or else Debian's, unpacked under DROVER_HOME.

python -m tests.support.browser             make sure that there is one
python -m tests.support.browser URL FILE    take the README's picture of a live service
"""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from serve_app.config.home import drover_home
from serve_app.engine.build.commands import run
from serve_app.engine.install.debian import is_debian
from tests.support import debs

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
PACKAGES = ("chromium", "fonts-inter")
QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
)
_LAUNCHER = """#!/bin/sh
root=${0%/*}
for folder in "$root"/lib/*-linux-gnu* "$root"/usr/lib/*-linux-gnu*; do
    libraries=$libraries$folder:$folder/pulseaudio:
done
export LD_LIBRARY_PATH="$libraries$root/usr/lib/chromium" FONTCONFIG_FILE="$root/fonts.conf"
exec "$root/usr/lib/chromium/chromium" "$@"
"""
_FONTS = """<fontconfig>
<dir prefix="relative">usr/share/fonts</dir><dir>/usr/share/fonts</dir>
<cachedir prefix="xdg">fontconfig</cachedir>
<alias binding="same"><family>sans-serif</family><prefer><family>Inter</family></prefer></alias>
</fontconfig>
"""


def _unpacked():
    return drover_home() / "test-browser" / f"v1-{debs.host_tag()}"


def find():
    if path := next(filter(None, map(shutil.which, NAMES)), None):
        return Path(path)
    launcher = _unpacked() / "chromium" if is_debian() else None
    return launcher if launcher and launcher.exists() else None


def obtain():
    if found := find():
        return found
    if not is_debian():
        sys.exit("The tests of the status page need Chromium. Install it, and put it on PATH.")
    target = _unpacked()
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / "lock"):
        if not find():
            print("Downloading Debian's Chromium", file=sys.stderr)
            partial = target.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            _unpack_into(partial)
            shutil.rmtree(target, ignore_errors=True)
            partial.rename(target)
    return find()


def _unpack_into(root):
    debs.unpack(PACKAGES, root)
    (root / "fonts.conf").write_text(_FONTS)
    (root / "chromium").write_text(_LAUNCHER)
    (root / "chromium").chmod(0o755)
    run([root / "chromium", "--version"], "Chromium")


@contextmanager
def chromium(host="127.0.0.1"):
    """A Playwright browser that can look up no name but `host`."""
    from playwright.sync_api import sync_playwright

    path = find()
    assert path, "there is no Chromium; run `make setup`"
    only = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*QUIET, only])
        try:
            yield browser
        finally:
            browser.close()


def screenshot(url, file, *, key=None, prompt=None, model=None, watch_s=60, dark=False):
    """Watches the service at `url` for a while, so that the charts fill, and saves the page.

    `prompt` is then sent through the chat box. Load for the charts is the caller's to make.
    """
    with chromium(urlsplit(url).hostname) as browser:
        page = browser.new_page(
            viewport={"width": 1280, "height": 640},
            device_scale_factor=1.5,
            color_scheme="dark" if dark else "light",
        )
        page.goto(f"{url.rstrip('/').removesuffix('/ui')}/ui")
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        page.locator(".model").first.wait_for()
        page.wait_for_timeout(watch_s * 1000)
        if prompt:
            if model:
                page.locator("#chat-model").select_option(model)
            page.get_by_label("Message").fill(prompt)
            page.keyboard.press("Enter")
            page.locator(".turn.assistant:not(.writing)").wait_for(timeout=120_000)
        page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
        page.screenshot(path=file, full_page=True)


if __name__ == "__main__":
    found = obtain()
    if len(sys.argv) == 1:
        print(found)
    elif len(sys.argv) == 3:
        key = os.environ.get("DROVER_API_KEY")
        screenshot(*sys.argv[1:], key=key, prompt="What is the capital of France?")
    else:
        sys.exit(__doc__)
