"""Downloads with the system's apt, mirror and network settings, without changing the system."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from serve_app.engine.build.commands import run

_ROLLING_SUITES = {"oldstable", "stable", "testing", "unstable", "sid"}
_TIMEOUT_S = 1800
# Whatever the system allows, a repository without a good signature is refused.
_STRICT = {
    "Acquire::AllowInsecureRepositories": "false",
    "Acquire::AllowWeakRepositories": "false",
    "Acquire::AllowDowngradeToInsecureRepositories": "false",
    "APT::Get::AllowUnauthenticated": "false",
    "APT::Update::Error-Mode": "any",
}


@dataclass(frozen=True)
class AptSource:
    uri: str
    suites: Sequence[str]
    components: Sequence[str]
    signed_by: str


def one_line_sources(text: str) -> Iterator[AptSource]:
    for line in text.splitlines():
        if match := re.match(r"\s*deb\s+(?:\[(.*?)\]\s*)?(\S+)\s+(\S+)(.*)", line.split("#")[0]):
            options, uri, suite, components = match.groups("")
            key = re.search(r"signed-by=(\S+)", options)
            yield AptSource(uri, [suite], components.split(), key[1] if key else "")


def deb822_sources(text: str) -> Iterator[AptSource]:
    text = re.sub(r"(?m)^#.*\n?", "", text)
    for stanza in re.split(r"\n\s*\n", text):
        pairs = re.findall(r"(?m)^([\w-]+):(.*(?:\n[ \t].*)*)", stanza)
        fields = {name.lower(): value.split() for name, value in pairs}
        enabled = "".join(fields.get("enabled", [])).lower() not in {"no", "false", "off", "0"}
        if enabled and "deb" in fields.get("types", []):
            signed_by = " ".join(fields.get("signed-by", []))
            for uri in fields.get("uris", []):
                yield AptSource(
                    uri, fields.get("suites", []), fields.get("components", []), signed_by
                )


def debian_mirrors(sources: Sequence[AptSource], codename: str) -> list[str]:
    """The sources that carry Debian itself, not its security updates or a vendor's packages."""
    uris = [
        source.uri
        for source in sources
        if "main" in source.components
        and (_ROLLING_SUITES | {codename}).intersection(source.suites)
        and (not source.signed_by or "debian-archive" in source.signed_by)
        and not source.uri.startswith("cdrom:")
    ]
    return list(dict.fromkeys(uris))


def system_sources() -> list[AptSource]:
    query = ["LIST", "Dir::Etc::sourcelist/f", "PARTS", "Dir::Etc::sourceparts/d"]
    where = dict(re.findall(r"(?m)^(\w+)='(.*)'$", run(["apt-config", "shell", *query], "apt")))
    parts = sorted(Path(where["PARTS"]).glob("*"), key=lambda p: (p.stem != "debian", p.name))
    sources: list[AptSource] = []
    for path in (Path(where["LIST"]), *parts):
        parse = {".list": one_line_sources, ".sources": deb822_sources}.get(path.suffix)
        if parse and path.is_file() and os.access(path, os.R_OK):
            sources += parse(path.read_text(errors="replace"))
    return sources


class PrivateApt:
    """apt-get for one suite of one mirror, trusting one keyring and writing only in `folder`."""

    def __init__(self, folder: Path, mirror: str, suite: str, keyring: Path) -> None:
        self._folder = folder
        for name in ("none", "keys", "lists/partial", "archives/partial"):
            (folder / name).mkdir(parents=True)
        shutil.copyfile(keyring, folder / "keys/debian.gpg")
        (folder / "status").touch()
        (folder / "sources.list").write_text(f"deb {mirror} {suite} main\n")
        config = folder / "apt.conf"
        config.touch(0o600)  # A proxy's password may be among the inherited settings.
        config.write_text(_network_settings() + self._own_settings())
        self._env = {**os.environ, "APT_CONFIG": str(config), "LC_ALL": "C"}

    def update(self) -> None:
        self._apt_get("update")

    def download(self, packages: Sequence[str]) -> list[Path]:
        """The packages and all that they depend on, each checked against the signed index."""
        self._apt_get("install", "--download-only", "--no-install-recommends", "--yes", *packages)
        return sorted((self._folder / "archives").glob("*.deb"))

    def _apt_get(self, *args: str) -> None:
        run(["apt-get", "-qq", *args], f"apt-get {args[0]}", env=self._env, timeout_s=_TIMEOUT_S)

    def _own_settings(self) -> str:
        folder, none = self._folder, self._folder / "none"
        settings = {
            # The system's own files are left unread because they hold hooks that change it.
            "Dir::Etc::main": none / "apt.conf",
            "Dir::Etc::parts": none,
            "Dir::Etc::preferences": none / "preferences",
            "Dir::Etc::preferencesparts": none,
            "Dir::Etc::sourcelist": folder / "sources.list",
            "Dir::Etc::sourceparts": none,
            "Dir::Etc::trusted": none / "trusted.gpg",
            "Dir::Etc::trustedparts": folder / "keys",
            "Dir::State": folder,
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder,
            "Dir::Log": folder,
            "Debug::NoLocking": "true",
            "Acquire::Languages": "none",
            **_STRICT,
        }
        return "".join(f'{name} "{value}";\n' for name, value in settings.items())


def _network_settings() -> str:
    """The operator's proxies, certificates and date checks, which the mirror may need."""
    wanted = r"(?im)^Acquire::(?:(?:https?|ftp|tor)::|Check-|Force|Retries|M(?:ax|in)-).*;\n"
    return "".join(re.findall(wanted, run(["apt-config", "dump"], "apt")))
