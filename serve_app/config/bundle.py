"""A bundle's manifest: the engines and models in a folder that `drover bundle` wrote."""

import json
import os
import platform
import socket
import stat
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel

from serve_app.config.paths import absolute
from serve_app.config.variables import variable
from serve_app.errors import DroverError

FORMAT = 1
MANIFEST = "drover-bundle.json"
VARIABLE = "DROVER_BUNDLE"


class BundleError(DroverError):
    """A bundle is missing or damaged. Replicas retry, since its mount may yet appear."""

    status = 503
    code = "model_unavailable"


def _inside(name: str) -> str:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError("a path leaves the bundle")
    return name


Name = Annotated[str, AfterValidator(_inside)]


class File(BaseModel):
    size: int
    sha256: str
    executable: bool = False


class BundledModel(BaseModel):
    source: str
    """Where it came from, for display. It holds no credentials."""
    commit: str | None = None
    shards: list[Name]
    projector: list[Name] = []


class Manifest(BaseModel):
    format: int
    platform: str
    engines: dict[str, Name]
    """The llama-server for `cpu` replicas and for `gpu` replicas."""
    models: dict[str, BundledModel]
    files: dict[Name, File]
    links: dict[Name, str]


def this_platform() -> str:
    return f"{sys.platform}-{platform.machine().lower()}"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Self:
        folder = absolute(folder)
        path = folder / MANIFEST
        try:
            record = json.loads(path.read_bytes())
            if record["format"] > FORMAT:
                raise BundleError(f"{folder} was made by a newer Drover; upgrade this one")
            return cls(folder, Manifest.model_validate(record))
        except OSError as error:
            raise BundleError(
                f"{folder} is no bundle on node {socket.gethostname()} ({path.name}: "
                f"{error.strerror}); name a folder that `drover bundle` wrote, and mount it on "
                "every node"
            ) from None
        except (ValueError, TypeError, KeyError):
            raise BundleError(f"{path} is damaged; copy the bundle again") from None

    def engine(self, gpu: bool) -> Path:
        kind = "gpu" if gpu else "cpu"
        if kind not in self.manifest.engines:
            raise self.lacks([f"an engine for {kind.upper()} replicas"])
        if self.manifest.platform != this_platform():
            raise BundleError(
                f"the engines in {self.folder} are for {self.manifest.platform}, and this node is "
                f"{this_platform()}; export a bundle on such a machine, or set DROVER_LLAMA_SERVER"
            )
        return self.folder / self.manifest.engines[kind]

    def lacks(self, things: Iterable[str]) -> BundleError:
        return BundleError(
            f"the bundle {self.folder} does not hold {', '.join(things)}, and nothing else is "
            f"used while {VARIABLE} is set; run `drover bundle` on this config"
        )

    def damage(self, names: Iterable[str]) -> Iterator[str]:
        """What is wrong with these files and links, as far as can be told without reading them."""
        for name in names:
            try:
                if fault := self._fault(name):
                    yield f"{self.folder / name} {fault}"
            except FileNotFoundError:
                yield f"{self.folder / name} is missing"
            except OSError as error:
                yield f"{self.folder / name} cannot be read: {error.strerror}"

    def _fault(self, name: str) -> str | None:
        path = self.folder / name
        if (target := self.manifest.links.get(name)) is not None:
            if stat.S_ISLNK(path.lstat().st_mode) and path.readlink() == Path(target):
                return None
            return f"is no longer a link to {target}"
        status, file = path.stat(), self.manifest.files.get(name)
        if file and status.st_size != file.size:
            return f"has {status.st_size:,} bytes, not {file.size:,}"
        if file and file.executable and not os.access(path, os.X_OK):
            return "is not executable: its mode was lost, or the mount is noexec"
        return None


def active_bundle() -> Bundle | None:
    """The bundle that this node takes its engines and models from, if the operator named one."""
    named = variable(VARIABLE)
    return Bundle.open(Path(named)) if named else None
