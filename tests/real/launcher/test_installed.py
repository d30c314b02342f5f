"""Drover installed outside the checkout, with no network and an empty home."""

import sys

from serve_app.cli.bundle import bundle
from tests.support import assets
from tests.support.cluster import ROOT
from tests.support.packaging import install, repository, run, visit


def files(env):
    (package,) = env.glob("lib/python*/site-packages/serve_app")
    found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package): path.read_bytes() for path in found}


def test_a_wheel_serves_from_a_bundle_and_a_git_url_installs_the_same(tmp_path):
    source = repository(tmp_path / "source")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source)
    drover = install(tmp_path / "wheel", next(tmp_path.glob("drover-*.whl")))
    install(tmp_path / "git", f"git+{source.as_uri()}")
    assert files(tmp_path / "git") == files(tmp_path / "wheel")

    bundle(ROOT / "configs/default.yaml", tmp_path / "bundle")
    printed = visit(tmp_path, drover, assets.CHAT, DROVER_BUNDLE=str(tmp_path / "bundle"))
    assert "smollm2-135m-instruct" in printed
