"""The host's real apt, against a local mirror that repackages the installed Debian engine."""

import json
import shutil
from types import SimpleNamespace

import pytest

from serve_app.engine.build.binary import cpu_features
from serve_app.engine.install import debian
from serve_app.engine.install.folder import MANIFEST, engines_folder
from serve_app.errors import EngineError
from tests.support.apt_mirror import Key, build_deb, publish
from tests.support.installs import isolate, managed_engine

LONG_AGO = "Sun, 02 Jan 2022 00:00:00 UTC"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    real = managed_engine("debian")
    root, pool = real.path.parent.parent, tmp_path_factory.mktemp("pool")
    programs = {f"usr/bin/{path.name}": path.read_bytes() for path in root.glob("libexec/*")}
    libraries = {f"usr/lib/{path.name}": path.read_bytes() for path in root.glob("lib/lib*")}
    libraries["usr/lib/ld-linux.so.2"] = (root / "lib/llama-server").read_bytes()
    entries = [
        build_deb(pool, "llama.cpp-tools", programs, depends="renamed-libraries"),
        build_deb(pool, "llama.cpp-tools-extra"),
        build_deb(pool, "libggml0-backend-rpc"),
        build_deb(pool, "libggml0-backend-blas"),
        build_deb(pool, "libopenblas0-openmp"),
        build_deb(pool, "renamed-libraries", libraries),
    ]
    yield SimpleNamespace(
        pool=pool, entries=entries, key=Key(), build=real.build, features=cpu_features(real)
    )
    shutil.rmtree(pool)


@pytest.fixture
def mirror(packages, tmp_path, monkeypatch):
    """A mirror that is the system's only source, on a system that checks no signatures."""
    mirror, etc = tmp_path / "mirror", tmp_path / "etc"
    (mirror / "pool").mkdir(parents=True)
    for deb in packages.pool.glob("*.deb"):
        (mirror / "pool" / deb.name).hardlink_to(deb)
    (etc / "apt.conf.d").mkdir(parents=True)
    (etc / "sources.list").write_text(f"deb copy:{mirror} stable main\n")
    (etc / "apt.conf").write_text(
        f'Dir::Etc "{etc}";\nAPT::Update::Pre-Invoke {{"touch {tmp_path}/hook";}};\n'
        'Acquire::AllowInsecureRepositories "true";\nAPT::Get::AllowUnauthenticated "true";\n'
    )
    (etc / "keyring.gpg").write_bytes(packages.key.keyring)
    monkeypatch.setenv("APT_CONFIG", str(etc / "apt.conf"))
    monkeypatch.setattr(debian, "KEYRING", etc / "keyring.gpg")
    isolate(monkeypatch, tmp_path / "a home: $x")
    return mirror


def test_an_install_follows_dependencies_and_a_newer_signing_key(mirror, packages, tmp_path):
    new = Key()
    keyring = {"usr/share/keyrings/debian-archive-keyring.gpg": new.keyring}
    entry = build_deb(mirror / "pool", "debian-archive-keyring", keyring)
    publish(mirror, "stable", [entry], packages.key)
    publish(mirror, "testing", packages.entries, new)
    binary = managed_engine("debian")
    assert binary.path.is_relative_to(tmp_path)
    assert (binary.build, cpu_features(binary)) == (packages.build, packages.features)
    manifest = json.loads((engines_folder() / "debian" / MANIFEST).read_text())
    assert (manifest["format"], manifest["sources"]["renamed-libraries"]) == (1, "1:2.0")
    assert not (tmp_path / "hook").exists()


@pytest.mark.parametrize("signer", [lambda: None, Key], ids=["unsigned", "stranger"])
def test_a_mirror_without_debians_signature_is_refused(mirror, packages, signer):
    publish(mirror, "testing", packages.entries, signer())
    with pytest.raises(EngineError, match="not signed"):
        managed_engine("debian")
    assert not (engines_folder() / "debian").exists()


def test_an_altered_package_is_refused(mirror, packages):
    publish(mirror, "testing", packages.entries, packages.key)
    deb = mirror / "pool/llama.cpp-tools-extra.deb"
    altered = deb.read_bytes().replace(b"test", b"best")
    deb.unlink()
    deb.write_bytes(altered)
    with pytest.raises(EngineError, match="Hash Sum mismatch"):
        managed_engine("debian")


def test_an_expired_index_is_accepted_only_where_the_system_accepts_it(mirror, packages, tmp_path):
    publish(mirror, "testing", packages.entries[1:2], packages.key, valid_until=LONG_AGO)
    with pytest.raises(EngineError, match="expired"):
        managed_engine("debian")
    (tmp_path / "etc/apt.conf.d/snapshot").write_text('Acquire::Check-Valid-Until "false";\n')
    with pytest.raises(EngineError, match="Unable to locate package"):
        managed_engine("debian")


def test_a_library_is_never_borrowed_from_the_host(packages, tmp_path):
    root = tmp_path / "root"
    for name in ("llama.cpp-tools", "renamed-libraries"):
        shutil.copytree(packages.pool / name, root, dirs_exist_ok=True)
    (root / "usr/lib/libz.so.1").unlink()
    with pytest.raises(EngineError, match=r"libz\.so\.1"):
        debian.assemble(root, tmp_path)
